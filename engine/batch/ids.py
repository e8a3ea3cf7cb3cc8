"""Gives each line an id that no other has."""

import hashlib
from collections.abc import Callable, Iterable

from ...model.base.errors import RequestError, brief

Id = str | int


def hashed(name: object) -> bytes:
    """Smaller than a long id. 7 and "7" are the same."""
    return hashlib.blake2b(str(name).encode(errors="surrogatepass"), digest_size=12).digest()


class Ids:
    def __init__(self, look_ahead: Callable[[], Iterable[Id]] = tuple, *, strict: bool = True) -> None:
        """`look_ahead` gives every id that the input states, if the input can be read twice.

        If it isn't `strict`, a line whose own id won't do gets another, and doesn't fail.
        """
        self.strict = strict
        self._look_ahead = look_ahead
        self._stated: set[bytes] | None = None
        self._first_lines: dict[bytes, int] = {}  # of the stated ids so far
        self._made: set[bytes] = set()

    def claim(self, name: Id, line: int) -> None:
        key = hashed(name)
        if key in self._made:  # only if the input can't be read ahead
            raise RequestError(f"the id {brief(name)} was given to an earlier line with none; give the line another")
        first = self._first_lines.setdefault(key, line)
        if first != line:
            raise RequestError(f"the id {brief(name)} is already that of line {first}")

    def make(self, number: int) -> Id:
        """For a line with no id: its number, unless that is another line's id."""
        if self._stated is None:
            self._stated = set(map(hashed, self._look_ahead()))
        name: Id = number
        while (key := hashed(name)) in self._stated or key in self._first_lines:
            name = f"row-{name}"
        self._made.add(key)
        return name
