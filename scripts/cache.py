"""Lists or clears the weights, programs and kernels that are kept so that the next start is quick."""

import datetime

from absl import flags as absl_flags

from ..engine.common.progress import human
from ..engine.device import cache_folder
from ..engine.device.cache_folder import KERNELS, PROGRAMS, WEIGHTS, CachedFile
from ..model.base.disk import PARTIAL
from . import flags


def define(values: flags.Values) -> None:
    absl_flags.DEFINE_bool("clear", False, "Remove it all. Running engines go on unharmed.", flag_values=values)


def run(values: flags.Values) -> int:
    limit = cache_folder.limit()
    entries = cache_folder.entries()
    if values.clear:
        removed = [entry for entry in entries if cache_folder.remove(entry)]
        print(f"Removed {_size(removed)} from {cache_folder.location()}")
        return 0
    print(
        f"{cache_folder.location()} holds {_size(entries)}; {cache_folder.LIMIT_VARIABLE} limits it to {human(limit)}"
    )
    for entry in reversed(entries):
        if entry.kind == WEIGHTS:
            _print_row([entry], "unfinished weights" if entry.path.suffix == PARTIAL else entry.path.stem)
    for kind, name in ((PROGRAMS, "compiled programs"), (KERNELS, "compiled kernels")):
        if own := [entry for entry in entries if entry.kind == kind]:
            _print_row(own, name)
    return 0


def _size(entries: list[CachedFile]) -> str:
    return human(sum(entry.size for entry in entries))


def _print_row(entries: list[CachedFile], name: str) -> None:
    used = datetime.datetime.fromtimestamp(entries[-1].used).astimezone()
    print(f"{_size(entries):>10}  last used {used:%Y-%m-%d %H:%M}  {name}")
