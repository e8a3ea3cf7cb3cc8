"""The settings of a job: the keywords of `run_batch`, and the flags of the same names."""

import codecs
import collections
import csv
import json
import os
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, JsonValue, field_validator, model_validator

from ...model.base.errors import brief
from ..common.checked import Int, Options, suggest
from ..common.request_options import MAX_COMPLETIONS, ChatOptions
from ..core.prompts import CHAT_KEYS
from ..inputs.json import parse
from ..inputs.table import fold
from ..openai.requests import SETTING_KEYS, TOOL_KEYS
from ..text.grammar import MAX_GRAMMAR_CHARACTERS

PROMPT_OPTIONS = (*CHAT_KEYS, "add_special_tokens")
LINE_SETTINGS = frozenset((*PROMPT_OPTIONS, *SETTING_KEYS, *TOOL_KEYS))  # what a plain line may set
_SCHEMA_KEYWORDS = frozenset(("type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"))
_MAX_SCHEMA_BYTES = 8 * MAX_GRAMMAR_CHARACTERS


class BatchOptions(ChatOptions):
    input_format: Literal["jsonl", "csv", "tsv", "xlsx", "parquet", "text"] | None = Field(
        default=None, description="jsonl covers JSON arrays too. Unset: from the file's name, or else from its content."
    )
    encoding: str | None = Field(
        default=None, description="Of an input with no byte-order mark. Unset: UTF-8 or UTF-16."
    )
    quoting: bool | None = Field(
        default=None, description="Whether quotes in a CSV or TSV enclose cells. Unset: in a TSV, where they seem to."
    )
    sheet: str | None = Field(default=None, description="Of a workbook. Unset: the one with the prompt's column.")
    prompt_column: str | None = Field(default=None, min_length=1, description="The column or field with the prompt.")
    template: str | None = Field(
        default=None, description="Makes each prompt from the columns, as in 'Translate: {text}'."
    )
    image_column: str | None = Field(
        default=None, min_length=1, description="The column or field with each line's images: paths, or their bytes."
    )
    id_column: str | None = Field(default=None, min_length=1, description="The column or field with the id. Unset: id.")
    setting_columns: list[str] | None = Field(
        default=None,
        description="The columns that set their line's settings. Unset: none in a table, or beside a template.",
    )
    chat: bool = Field(
        default=False, description="Send each text prompt as a user's message, through the chat template."
    )
    drop_final_reply: bool = Field(
        default=False, description="Answer a conversation that ends with a reply without it, and carry that along."
    )
    json_schema: dict[str, JsonValue] | None = Field(
        default=None, description="A file with the JSON schema of the answers. Its fields become a table's columns."
    )
    choices: list[Annotated[str, Field(pattern=r"\S", strict=True)]] | None = Field(
        default=None,
        min_length=2,
        max_length=MAX_COMPLETIONS,
        fail_fast=True,
        description="Labels, with commas between. Each line gets the likeliest, and the probability of each.",
    )
    num_shards: Int = Field(default=1, ge=1, description="Split the input over this many independent jobs.")
    shard_index: Int = Field(default=0, ge=0, description="Which of them this is, from 0.")
    ordered: bool = Field(default=False, description="Leave the finished output in the input's order.")
    overwrite: bool = Field(default=False, description="Discard the output's results and start again.")
    retry_failed: bool = Field(
        default=False, description="Run again the lines that have an error, which may since be edited."
    )

    @field_validator("setting_columns", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("setting_columns")
    @classmethod
    def _are_settings(cls, given: list[str] | None) -> list[str] | None:
        """Each may be several, with commas between."""
        if given is None:
            return None
        names = sorted({fold(name) for text in given for name in text.split(",")} - {""})
        for name in set(names) - LINE_SETTINGS - {"model"}:
            raise ValueError(f"{name} is no setting{suggest(name, LINE_SETTINGS)}")
        return names

    @field_validator("json_schema", mode="before")
    @classmethod
    def _as_schema(cls, value: object) -> object:
        if isinstance(value, type) and issubclass(value, BaseModel):
            return value.model_json_schema()
        if isinstance(value, str) and value.lstrip().startswith("{"):
            return parse(value)
        return _read_schema(value) if isinstance(value, str | os.PathLike) else value

    @field_validator("json_schema")
    @classmethod
    def _constrains(cls, schema: dict[str, JsonValue] | None) -> dict[str, JsonValue] | None:
        """JSON Schema ignores keys that it doesn't know, so any other mapping would allow any answer."""
        if schema and _SCHEMA_KEYWORDS.isdisjoint(schema):
            raise ValueError('it has no "type" or "properties"; give the JSON schema itself, with nothing around it')
        return schema

    @field_validator("choices", mode="before")
    @classmethod
    def _as_labels(cls, value: object) -> object:
        """Text is a row of CSV, so that a label in quotes may have a comma."""
        if not isinstance(value, str):
            return value
        try:
            return [label.strip() for label in next(csv.reader([value], skipinitialspace=True, strict=True))]
        except csv.Error:
            raise ValueError('put a label that has a comma, a quote or a line break in quotes: "a, b",c') from None

    @field_validator("choices")
    @classmethod
    def _differ(cls, labels: list[str] | None) -> list[str] | None:
        for label, count in collections.Counter(labels or ()).items():
            if count > 1:
                raise ValueError(f"{brief(label)} is there twice")
        return labels

    @field_validator("encoding")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError("there is no such text encoding; try utf-8, cp1252 or utf-16-le") from None
        return name and codecs.lookup(name).name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.shard_index >= self.num_shards:
            raise ValueError(f"shard_index={self.shard_index} must be below num_shards={self.num_shards}")
        if self.prompt_column and self.template is not None:
            raise ValueError("prompt_column and template both say where the prompt is; give only one")
        if self.choices and self.json_schema is not None:
            raise ValueError("choices and json_schema both give the answer's form; give only one")
        return self


def _read_schema(path: str | os.PathLike[str]) -> object:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MAX_SCHEMA_BYTES + 1)
    except OSError as error:
        raise ValueError(f"can't read the file: {error.strerror}") from None
    if len(data) > _MAX_SCHEMA_BYTES:
        raise ValueError(f"the file is over the limit of {_MAX_SCHEMA_BYTES >> 20} MiB")
    return parse(data.decode(json.detect_encoding(data)))


class ClusterOptions(Options):
    ray_address: str | None = Field(
        default=None,
        pattern=r"^(local|auto|[\w.\[\]:-]+:\d+)$",
        description="Run on Ray: local starts it here, auto finds a running cluster, HOST:PORT names one.",
    )
    num_replicas: Int | None = Field(
        default=None, ge=1, description="Engines on Ray. Unset: as many as the GPUs hold, or 1 with none."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.num_replicas and not self.ray_address:
            raise ValueError("num_replicas needs ray_address; set that to local, auto or HOST:PORT")
        return self
