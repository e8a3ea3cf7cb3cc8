"""Makes an int4 checkpoint, and reports what it loses on held-out text. Run the same command again to resume."""

import json

from absl import flags as absl_flags

from ..engine.common.engine_options import EngineOptions
from ..engine.common.progress import human
from ..engine.quantize.job import QuantizeOptions, quantize
from . import convert, flags


def define(values: flags.Values) -> None:
    flags.define_fields(values, QuantizeOptions)
    convert.define_files(values)
    flags.define_fields(values, EngineOptions, ("rounding", "group_size", "quantize_head", "keep_dense"))
    absl_flags.DEFINE_enum("output_format", "text", ["text", "json"], "Of the report.", flag_values=values)


def run(values: flags.Values) -> int:
    engine = EngineOptions(quantization="int4", **flags.given(values, EngineOptions))
    options = QuantizeOptions(**flags.given(values, QuantizeOptions))
    r = quantize(flags.model_name(values), convert.output(values), engine, options)
    if values.output_format == "json":
        print(json.dumps(r))
        return 0
    print(f"Wrote {r['output']}. Against the original, on {r['tokens']:,} held-out tokens:")
    print(f"  size                 {human(r['original_bytes'])} -> {human(r['bytes'])}")
    print(f"  perplexity           {r['original_perplexity']:.2f} -> {r['perplexity']:.2f}")
    print(f"  KL                   {r['kl']:.4f}")
    print(f"  top-token agreement  {r['top_token_agreement']:.1%}")
    return 0
