"""The settings of a job: the keywords of `run_batch`, and the flags of the same names."""

import codecs
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from ..options import ChatOptions, Int, Options


class BatchOptions(ChatOptions):
    input_format: Literal["jsonl", "csv", "tsv", "parquet", "text"] | None = Field(
        default=None, description="jsonl covers JSON arrays too. Unset: from the file's name, or else from its content."
    )
    encoding: str | None = Field(
        default=None, description="Of an input with no byte-order mark. Unset: UTF-8 or UTF-16."
    )
    prompt_column: str | None = Field(default=None, min_length=1, description="The column or field with the prompt.")
    template: str | None = Field(
        default=None, description="Makes each prompt from the columns, as in 'Translate: {text}'."
    )
    id_column: str | None = Field(default=None, min_length=1, description="The column or field with the id. Unset: id.")
    chat: bool = Field(
        default=False, description="Send each text prompt as a user's message, through the chat template."
    )
    num_shards: Int = Field(default=1, ge=1, description="Split the input over this many independent jobs.")
    shard_index: Int = Field(default=0, ge=0, description="Which of them this is, from 0.")
    ordered: bool = Field(default=False, description="Leave the finished output in the input's order.")
    overwrite: bool = Field(default=False, description="Discard the output's results and start again.")
    retry_failed: bool = Field(
        default=False, description="Run again the lines that have an error, which may since be edited."
    )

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
