"""Reads a `--flagfile`: one flag a line, as `--flag=value` or `--flag value`."""

import re
from collections.abc import Container

from ..model.base.errors import OptionError, brief
from .reading import read_file

_SPACED = re.compile(r"(--?[A-Za-z][\w.-]*)\s+(.*)")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")


def read(path: str, known: Container[str]) -> list[str]:
    """As words of a command line. `known` has the names of the command's flags."""
    words = []
    for line in map(str.strip, re.split("[\r\n]", read_file(path))):
        if not line or line.startswith(("#", "//")):
            continue
        if not (found := _SPACED.fullmatch(line)):
            words.append(line)
            continue
        flag, value = found.groups()
        if quoted := _QUOTED.fullmatch(value):
            value = quoted[1] or quoted[2] or ""
        elif any(name.replace("-", "_") in known for name in re.findall(r"(?<!\S)--(?:no-?)?([\w-]+)", value)):
            raise OptionError(f"{path} has two flags in the line {brief(line, 120)}; give each a line of its own")
        words.append(f"{flag}={value}")
    return words
