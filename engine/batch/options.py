"""The settings of a job: the keywords of `run_batch`, and the flags of the same names."""

import codecs
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from ..common.checked import Int, Options, suggest
from ..common.request_options import ChatOptions
from ..core.prompts import CHAT_KEYS
from ..inputs.table import fold
from ..openai.requests import SETTING_KEYS, TOOL_KEYS

PROMPT_OPTIONS = (*CHAT_KEYS, "add_special_tokens")
LINE_SETTINGS = frozenset((*PROMPT_OPTIONS, *SETTING_KEYS, *TOOL_KEYS))  # what a plain line may set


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
        return self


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
