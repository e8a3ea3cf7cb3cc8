"""Turns a file of texts into a file of embeddings. Run the same command again to resume."""

from ..engine import PoolingParams
from ..engine.batch.options import BatchOptions, ClusterOptions
from ..engine.batch.tasks.vectors import NOT_FOR_VECTORS
from . import flags, jobs


def define(values: flags.Values) -> None:
    jobs.define_files(values, ".jsonl or .parquet")
    flags.define_fields(values, PoolingParams)
    flags.define_fields(
        values, BatchOptions, [name for name in BatchOptions.model_fields if name not in NOT_FOR_VECTORS]
    )
    flags.define_fields(values, ClusterOptions)
    flags.define_engine(values, adapters=True)


def run(values: flags.Values) -> int:
    pooling = PoolingParams(**flags.given(values, PoolingParams))
    return jobs.run(values, pooling, BatchOptions(**flags.given(values, BatchOptions)))
