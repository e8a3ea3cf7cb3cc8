"""The three fates of one of vLLM's arguments: it is accepted, it works, or it is refused with what to do."""

import logging
from collections.abc import Callable, Mapping, Sized
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from ...model.base.errors import brief

log = logging.getLogger("headrace")

# The ways into vLLM's engine, by which training scripts swap weights.
_INTERNALS = ("llm_engine", "engine", "engine_core", "model_executor", "collective_rpc", "apply_model")

# From an argument's value and all the call's arguments to our own. It raises ValueError with advice.
Translation = Callable[[Any, Mapping[str, Any]], dict[str, Any]]


class Fate(NamedTuple):
    kind: Literal["accepted", "works", "refused"]
    names: tuple[str, ...]
    note: str  # why it is accepted, what it does, or what to do instead
    neutral: tuple[object, ...] = ()  # the values that a refused one may have, beside the empty ones
    translation: Translation | None = None


def accepted(why: str, names: str) -> Fate:
    """With any value, since it can't change a result here."""
    return Fate("accepted", tuple(names.split()), why)


def works(how: str, names: str, translation: Translation) -> Fate:
    """Under another name or in another form. One that has the same name here needs no entry."""
    return Fate("works", tuple(names.split()), how, translation=translation)


def refused(advice: str, names: str, *neutral: object) -> Fate:
    """Unless it is None, False, 0, empty or one of `neutral`."""
    return Fate("refused", tuple(names.split()), advice, neutral)


class Table:
    def __init__(self, *fates: Fate) -> None:
        self.fates = fates
        self._by_name = {name: fate for fate in fates for name in fate.names}

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def port(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Returns our own arguments, with any that the table doesn't know, and every refusal."""
        own = {name: value for name, value in given.items() if name not in self}
        refusals = []
        for name, value in given.items():
            fate = self._by_name.get(name)
            if fate is None or fate.kind == "accepted" or asks_for_nothing(value, fate.neutral):
                continue
            if fate.translation is None:
                refusals.append(f"{name}={brief(value)} is not implemented; {fate.note}")
                continue
            try:
                translated = fate.translation(value, given)
            except ValueError as error:
                refusals.append(f"{name}={brief(value)}: {error}")
                continue
            for twice in (key for key in translated if given.get(key) not in (None, False)):
                refusals.append(f"{name} and {twice} say the same thing; give only one")
            own |= translated
        return own, refusals


def asks_for_nothing(value: Any, neutral: tuple[object, ...] = ()) -> bool:
    if isinstance(value, str | int | float):
        return not value or value in neutral
    return (
        value is None or (isinstance(value, Sized) and not len(value)) or (isinstance(value, list) and value in neutral)
    )


class LikeVllm:
    """What `LLM` and `AsyncLLM` have for scripts that were written for vLLM's engines."""

    @classmethod
    def from_engine_args(cls, engine_args: object) -> Self:
        return cls(**vars(engine_args))

    if not TYPE_CHECKING:  # where it would hide misspelt names

        def __getattr__(self, name: str) -> None:
            """Scripts wrap a swap of weights in a bare `except`, and would go on with the old ones. So it is logged."""
            message = f"{type(self).__name__!r} object has no attribute {name!r}"
            if name in _INTERNALS:
                message += ". To load new weights, call update_weights(model.named_parameters()); none have been loaded"
                log.error("%s", message)
            raise AttributeError(message, name=name, obj=self)
