"""How much work the lines that are yet to be read will bring."""

_LONGEST_RUN = 10  # of refused lines that counts. A damaged stretch says nothing of the lines after it


class UnreadLines:
    def __init__(self, lines: int | None) -> None:
        """`lines` is how many this run will read, if that is known."""
        self._unread = lines
        self._counted = 0
        self._sequences = 0
        self._refused_in_a_row = 0

    def take(self, sequences: int) -> None:
        """A line has been read. One that is refused has no sequences."""
        if self._unread:
            self._unread -= 1
        self._refused_in_a_row = 0 if sequences else self._refused_in_a_row + 1
        self._counted += self._refused_in_a_row <= _LONGEST_RUN
        self._sequences += sequences

    def sequences(self) -> float | None:
        if self._unread is None or not self._counted:
            return None
        return self._unread * self._sequences / self._counted
