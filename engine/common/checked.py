"""`Options`, the base of every class of settings, and the types of their fields."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import pydantic
from pydantic import BaseModel, BeforeValidator, Field

from ...model.base.errors import OptionError, brief, problems
from .porting import Table

_MOST_REFUSALS = 20  # that one message lists


def _number(value: Any) -> object:
    """pydantic would read True as 1 and "2" as 2, which hides a mistake. NumPy's scalars are welcome."""
    if isinstance(value, bool | np.bool_ | str | bytes):
        raise ValueError("it must be a number")
    return value.item() if getattr(value, "shape", None) == () else value


Int = Annotated[int, BeforeValidator(_number)]
Float = Annotated[float, BeforeValidator(_number)]
TokenId = Annotated[int, Field(ge=0), BeforeValidator(_number)]


def as_list(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str) else value


def suggest(word: str, known: Iterable[str], prefix: str = "", cutoff: float = 0.8) -> str:
    """Only for a slip of the keys. A name that is merely alike has another meaning."""
    matches = difflib.get_close_matches(word[:100], list(known), n=1, cutoff=cutoff)
    return f"; did you mean {prefix}{matches[0]}?" if matches else ""


class Options(BaseModel, extra="forbid", allow_inf_nan=False):
    """Settings that are checked when made and when assigned, and that raise `OptionError`."""

    ported: ClassVar[Table] = Table()  # vLLM's other names

    def __init__(self, /, *positional: object, **settings: object) -> None:
        if positional:
            raise OptionError(f"{type(self).__name__} takes its settings by name, not {brief(positional[0])}")
        own, refusals = self.ported.port(settings)
        fields = type(self).model_fields
        refusals += unknown(own, fields)
        try:
            super().__init__(**{name: value for name, value in own.items() if name in fields})
        except pydantic.ValidationError as error:
            refusals += problems(error)
        refuse_all(refusals)

    def __setattr__(self, name: str, value: object) -> None:
        changed = self.clone(**{name: value})  # pydantic checks the rules between fields only after it has assigned
        vars(self).update(vars(changed))
        self.model_fields_set.update(changed.model_fields_set)

    def settings(self) -> dict[str, Any]:
        """Those that were given, and not left to their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def clone(self, **changes: object) -> Self:
        """A copy, with some settings changed."""
        return type(self)(**self.settings() | changes)


def unknown(names: Iterable[str], known: Mapping[str, object], prefix: str = "") -> list[str]:
    """A refusal for each that isn't `known`. A `prefix` makes them flags."""
    refusals = []
    for name in (name for name in names if name not in known):
        hint = suggest(name, known, prefix, cutoff=0.85)
        if prefix:
            refusals.append(f"{prefix}{name} is not a flag of this command{hint or '; see --help'}")
        else:
            refusals.append(f"{brief(name)} is not a setting that headrace implements{hint}")
    return refusals


def refuse_all(refusals: list[str]) -> None:
    """At once, so that porting a call takes one round."""
    if len(refusals) > 1:
        listed = "".join(f"\n  {refusal}" for refusal in refusals[:_MOST_REFUSALS])
        raise OptionError(f"{len(refusals)} settings are refused:{listed}")
    if refusals:
        raise OptionError(refusals[0])
