"""The one atomic write."""

import numpy as np
import pytest
from headrace.model.base import disk


def test_a_writer_may_seek(tmp_path):
    with disk.replacing(tmp_path / "a.npz") as file:
        np.savez(file, values=np.arange(5))
    assert np.load(tmp_path / "a.npz")["values"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("alone", [False, True])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, alone):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), disk.replacing(path, alone=alone) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
