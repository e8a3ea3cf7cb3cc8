"""The models and loads that `bench card` runs: those for a card, and the far smaller ones of a rehearsal."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from ....model.config.vision import REFERENCE_TOWER

_INT4 = "--quantization=int4"
_SHORT_LAYERS = 4  # one period of Qwen3.5's mixers


def _with_head(**keys: int) -> tuple[str, ...]:
    config = json.dumps({"method": "mtp", "num_speculative_tokens": 4, **keys})
    return "speculation", _INT4, "--acceptance=0.7", f"--speculative_config={config}"


class Loads(NamedTuple):
    runs: dict[str, tuple[str, ...]]  # benchmarks and their flags, in order
    profiles: dict[str, tuple[str, ...]]
    speculation: dict[str, tuple[str, ...]]
    prompts: tuple[int, ...]  # the lengths of those that are held against XLA
    shared: int  # tokens that those have in common
    reply: int
    timed_reply: int  # for choosing the loops
    tuned_rows: tuple[int, ...]  # of the products, the most important first
    tilings: int  # the most that are tried for one product
    contexts: tuple[tuple[int, int], ...]  # rows and tokens, for tuning the mixers
    lazy_rows: tuple[int, ...]  # for tuning DeltaNet's records
    tower: dict[str, int]  # a `vision_config` of Qwen3.5's
    image: tuple[int, int]  # its width and height
    patience: int = 1  # multiplies every deadline


CARD = Loads(
    runs={
        "cold": ("latency", _INT4),  # it compiles from nothing
        "int4": ("latency", _INT4),  # it finds its programs in the cache
        "bf16": ("latency", "--input_len=256", "--input_len=8192", "--input_len=32768", "--repeats=2"),
        "flood": ("throughput", "--sampling", "--repeats=1"),
        "flood_int4": ("throughput", _INT4, "--repeats=1"),
        "kernels": ("kernels", "--rows=1", "--rows=16", "--rows=256"),
    },
    profiles={
        "int4": ("latency", _INT4, "--repeats=1", "--profile"),
        "bf16": ("latency", "--repeats=1", "--profile"),
        "flood": ("throughput", "--num_prompts=256", "--repeats=1", "--profile"),
    },
    speculation={"mtp": _with_head(), "mtp_subset": _with_head(draft_vocab_size=65_536)},
    prompts=(200, 150, 140, 131),
    shared=128,
    reply=20,
    timed_reply=256,
    tuned_rows=(8, 256, 16, 64),
    tilings=8,
    contexts=((1, 320), (1, 32768), (8, 2048), (32, 2048)),
    lazy_rows=(16, 64, 256),
    tower=REFERENCE_TOWER,
    image=(640, 480),
)

_TINY_RUN = ("--input_len=4", "--output_len=2", "--repeats=1", "--max_num_seqs=2", "--max_num_batched_tokens=128")
REHEARSAL = Loads(
    runs={
        "cold": ("latency", _INT4, *_TINY_RUN),
        "int4": ("latency", _INT4, *_TINY_RUN),
        "flood": ("throughput", "--sampling", "--num_prompts=2", *_TINY_RUN),
    },
    profiles={"int4": ("latency", _INT4, *_TINY_RUN, "--profile")},
    speculation={"mtp_subset": (*_with_head(draft_vocab_size=128), "--output_len=8", *_TINY_RUN[-2:])},
    prompts=(66, 65),
    shared=64,
    reply=4,
    timed_reply=2,
    tuned_rows=(16,),
    tilings=2,
    contexts=((1, 64),),
    lazy_rows=(1,),
    tower={"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_position_embeddings": 4},
    image=(96, 64),
    patience=4,
)
TINY_MODEL = {
    "model_type": "qwen3_5_text",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
}
REHEARSED_KERNEL = "delta_step"  # the interpreter is slow, so a rehearsal's engines leave all others to XLA


def write_model(folder: Path, settings: dict[str, Any]) -> str:
    """A folder that opens with `random_weights`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    return str(folder.absolute())


def shortened(settings: dict[str, Any]) -> dict[str, Any]:
    """A model's first layers, at their full width."""
    if "text_config" in settings:
        return settings | {"text_config": shortened(settings["text_config"])}
    changes = {"num_hidden_layers": min(settings.get("num_hidden_layers", _SHORT_LAYERS), _SHORT_LAYERS)}
    if settings.get("layer_types"):
        changes["layer_types"] = settings["layer_types"][:_SHORT_LAYERS]
    return settings | changes
