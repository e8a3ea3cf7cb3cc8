"""`truncation: "auto"`: a conversation that is too long loses its oldest turns."""

import bisect
from collections.abc import Callable, Mapping
from typing import Any

from ...model.base.errors import ContextLengthError
from ..core.preparer import Prepared
from ..text.conversation import is_system


def fitted(prompt: Mapping[str, Any], prepare: Callable[[Mapping[str, Any]], Prepared], max_len: int) -> Prepared:
    """System messages and the last turn stay. Once turns must go, up to a quarter of the context is kept free."""
    try:
        return prepare(prompt)
    except ContextLengthError:
        messages = prompt["messages"]
        starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not starts:
            raise

    def from_turn(start: int) -> Prepared:
        return prepare({**prompt, "messages": [*filter(is_system, messages[:start]), *messages[start:]]})

    def leaves_room(start: int) -> bool:
        try:
            prepared = from_turn(start)
        except ContextLengthError:
            return False
        return max_len - len(prepared.tokens) >= min(prepared.params.max_tokens or max_len, max_len // 4)

    return from_turn(starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=leaves_room)])
