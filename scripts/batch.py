"""Turns a file of prompts into a file of results. Run the same command again to resume."""

from absl import flags as absl_flags

from ..engine import SamplingParams
from ..engine.batch.options import BatchOptions, ClusterOptions
from . import flags, jobs


def define(values: flags.Values) -> None:
    jobs.define_files(values, ".jsonl, or a table as .csv, .tsv, .xlsx or .parquet")
    fields = BatchOptions.model_fields
    absl_flags.DEFINE_string("json_schema", None, fields["json_schema"].description, flag_values=values)
    flags.define_fields(values, BatchOptions)
    flags.define_fields(values, ClusterOptions)
    flags.define_engine(values, adapters=True)
    flags.define_sampling(values)


def run(values: flags.Values) -> int:
    given = flags.given(values, BatchOptions)
    if "choices" in given:
        given["choices"] = ",".join(given["choices"])
    return jobs.run(values, SamplingParams(**flags.sampling_settings(values)), BatchOptions(**given))
