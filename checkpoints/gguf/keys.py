"""A GGUF file's keys, each checked as it is read."""

from collections.abc import Mapping
from typing import Any, TypeVar

import pydantic

from ...model.base.errors import CheckpointError, brief

Kind = TypeVar("Kind")


class Keys:
    """Those under one prefix. It notes which have been asked for, so that one which nothing heeds can be refused."""

    def __init__(self, values: Mapping[str, Any], prefix: str) -> None:
        self._prefix = prefix
        self._values = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        self._asked: set[str] = set()

    def get(self, key: str, kind: type[Kind]) -> Kind | None:
        self._asked.add(key)
        if key not in self._values:
            return None
        try:
            return pydantic.TypeAdapter(kind).validate_python(self._values[key])
        except pydantic.ValidationError:
            raise self.refusal(key) from None

    def need(self, key: str, kind: type[Kind]) -> Kind:
        if (value := self.get(key, kind)) is None:
            raise CheckpointError(f"it lacks the key {self._prefix}{key}; download it again")
        return value

    def by_layer(self, key: str, layers: int) -> list[int] | None:
        """A number that is given once, or for each layer."""
        if not isinstance(self._values.get(key), list):
            value = self.get(key, int)
            return None if value is None else [value] * layers
        values = self.need(key, list[int])
        if len(values) < layers:
            raise self.refusal(key)
        return values[:layers]

    def expect(self, key: str, *values: object) -> None:
        """It is absent, or has one of these values. With none given, any will do."""
        self._asked.add(key)
        if values and self._values.get(key, values[0]) not in values:
            raise self.refusal(key)

    def refuse_the_rest(self) -> None:
        if unknown := self._values.keys() - self._asked:
            raise self.refusal(min(unknown))

    def refusal(self, key: str) -> CheckpointError:
        named = brief(self._prefix + key, 120)
        return CheckpointError(f"the key {named} is {brief(self._values.get(key))}, which is not implemented")
