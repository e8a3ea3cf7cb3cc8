"""A job with `json_schema`: each answer is JSON, and its top-level fields are typed columns."""

import datetime
import functools
import json
import math
from collections.abc import Callable, Sequence

from pydantic import JsonValue

from ....checkpoints.adapters import Adapter
from ....model.base.errors import RequestError, brief
from ...common.outputs import RequestOutput
from ...common.request_options import SamplingParams, StructuredOutputsParams
from ...core.preparer import Prepared, Preparer
from ...core.prompts import Prompt
from ...openai.requests import ApiRequest
from ...openai.responses import Json
from ..kinds import BOOL, DATE, FLOAT, INT, OTHER, TEXT, UNKNOWN, Kind, joined, kind_of, list_of
from .generation import FINISH_REASON, Generation
from .task import ANSWER, RESULT_KEYS, Heading, Section

_KINDS = {"string": TEXT, "integer": INT, "number": FLOAT, "boolean": BOOL, "null": UNKNOWN}
_MOST_REFERENCES = 8  # that lead one to another
_OTHER_FIELDS = Heading("other_fields", Section.DETAILS)


class Extraction(Generation):
    result_keys = RESULT_KEYS | {"parsed"}
    name = "json_schema"

    def __init__(self, schema: dict[str, JsonValue]) -> None:
        self._form = StructuredOutputsParams(json=schema)
        self._schema = schema
        properties = self._resolved(schema).get("properties")
        self._fields: dict[str, Kind] = {}
        if isinstance(properties, dict):
            self._fields = {name: self._kind(each) for name, each in properties.items()}

    def prepare(
        self, request: ApiRequest, preparer: Preparer, prompt: Prompt, params: SamplingParams, adapter: Adapter | None
    ) -> list[Prepared]:
        if params.structured_outputs or request.tools:
            raise RequestError(
                "json_schema gives the answer's form; leave out structured_outputs, response_format and tools"
            )
        if not params.detokenize or params.max_tokens == 0:
            raise RequestError("json_schema reads the answer's text; leave detokenize on, and max_tokens above 0")
        return super().prepare(request, preparer, prompt, params.clone(structured_outputs=self._form), adapter)

    def answer(self, outputs: Sequence[RequestOutput], plain: Callable[[RequestOutput], Json]) -> Json:
        fields = plain(outputs[0])
        for sample in (fields, *fields.get("choices", ())):
            sample["parsed"] = self._parsed(sample)
        return fields

    def columns(self) -> dict[Heading, Kind]:
        fields = {Heading(name): kind for name, kind in self._fields.items()}
        return (fields or {ANSWER: self._kind(self._schema)}) | {FINISH_REASON: TEXT}

    def _answer_cells(self, sample: Json) -> dict[Heading, object]:
        return self._typed_cells(sample["parsed"])

    def _typed_cells(self, parsed: object) -> dict[Heading, object]:
        if not self._fields:
            return {ANSWER: _typed("the answer", parsed, self._kind(self._schema))}
        if not isinstance(parsed, dict):
            return {_OTHER_FIELDS: parsed}
        cells = {Heading(name): _typed(name, parsed.get(name), kind) for name, kind in self._fields.items()}
        if others := {name: value for name, value in parsed.items() if name not in self._fields}:
            cells[_OTHER_FIELDS] = others
        return cells

    def _parsed(self, sample: Json) -> object:
        """A number that is cut short is still JSON, so the ending is checked too."""
        text = sample["text"]
        if sample["finish_reason"] == "length":
            raise RequestError(
                f"its answer was cut short at {brief(text, 200)}; raise max_tokens, or bound the schema's fields"
            )
        if isinstance(sample["stop_reason"], str):
            raise RequestError(f"the stop {brief(sample['stop_reason'])} cut its answer short at {brief(text, 200)}")
        try:
            parsed = json.loads(text, parse_float=_finite)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"its answer {brief(text, 200)} can't be read as JSON: {error}") from None
        self._typed_cells(parsed)
        return parsed

    def _resolved(self, schema: JsonValue) -> dict[str, JsonValue]:
        """What it refers to, or what it is when it isn't null. Empty if that can't be told."""
        for _ in range(_MOST_REFERENCES):
            if not isinstance(schema, dict):
                break
            options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
            options = [each for each in options if each != {"type": "null"}] if isinstance(options, list) else []
            if isinstance(reference := schema.get("$ref"), str):
                schema = self._schema
                for key in reference.split("/")[1:]:
                    schema = schema.get(key) if isinstance(schema, dict) else None
            elif len(options) == 1 and "properties" not in schema:
                schema = options[0]
            else:
                return schema
        return {}

    def _kind(self, schema: JsonValue, *, is_item: bool = False) -> Kind:
        """Where the schema doesn't say, the values decide."""
        schema = self._resolved(schema)
        if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            return functools.reduce(joined, map(kind_of, values), UNKNOWN)
        named = schema.get("type", [])
        kinds = []
        for name in named if isinstance(named, list) else [named]:
            if name == "array" and not is_item and "prefixItems" not in schema:
                kinds.append(list_of(self._kind(schema.get("items"), is_item=True)))
            elif name == "string" and schema.get("format") == "date" and not is_item:
                kinds.append(DATE)
            else:
                kinds.append(_KINDS.get(str(name), OTHER))
        return functools.reduce(joined, kinds, UNKNOWN)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{brief(text)} is too large")
    return number


def _typed(name: str, value: object, kind: Kind) -> object:
    """A value that its column can't hold fails its own row, so that the column keeps its type."""
    try:
        if kind.is_list and isinstance(value, list):
            return [_typed(name, item, Kind(kind.name)) for item in value]
        if kind == DATE and isinstance(value, str):
            return datetime.date.fromisoformat(value)
        if kind == FLOAT and isinstance(value, int):
            return float(value)
        if kind == INT and kind_of(value) == OTHER:
            raise OverflowError("it is too large for 64 bits")
    except (ValueError, OverflowError) as error:
        raise RequestError(f"its answer has {brief(value)} for {brief(name)}: {error}") from None
    return value
