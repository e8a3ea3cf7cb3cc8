"""What a back end is chosen from."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..config import ModelConfig
from ..kernels.pallas.tuning import Tuning
from ..weights.formats import WeightFormat
from ..weights.specs import HEAD


class Wishes(NamedTuple):
    """The engine's options of these names."""

    kernels: str = "auto"
    dtype: str = "auto"
    num_threads: int | None = None
    int8_head: bool | None = None
    int8_activations: bool | None = None
    disabled_kernels: Sequence[str] = ()
    tuning: Tuning | None = None  # as its file has it

    def among(self, *names: str) -> list[str]:
        """Those of these options that are set."""
        return [name for name in names if getattr(self, name)]

    def may_round(self, form: WeightFormat) -> bool:
        """Whether 8 bits are the default."""
        return form.any_packed and self.dtype != "float32"

    def rounds_head(self, form: WeightFormat, config: ModelConfig) -> bool:
        if self.int8_head is not None:
            return self.int8_head
        return self.may_round(form) and not form.packed_head(config) and not form.keeps_dense(HEAD)


class Host(NamedTuple):
    cores: int  # for the native kernels, which run a thread on each
    devices: int  # that the engine runs on
    folder: Path  # for verdicts and machine code
    tp_size: int = 1  # the devices that the model is split over
