"""The whole job of `headrace quantize`: find text, round each block, save the checkpoint and report on it."""

import dataclasses
import hashlib
import logging
import math
from collections.abc import Callable
from typing import Any, Literal, Self

import jax.numpy as jnp
import numpy as np
from pydantic import Field, model_validator

from ...checkpoints import saving
from ...checkpoints.checkpoint import open_checkpoint
from ...checkpoints.fingerprint import fingerprint
from ...checkpoints.quantize.journal import open_journal
from ...checkpoints.quantize.quantizer import Quantizer
from ...checkpoints.tensors import Tensors
from ...model.base.errors import CheckpointError, OptionError
from ...model.weights.formats import WeightFormat
from ...model.weights.int4 import Rounded
from ..common.checked import Float, Int, Options
from ..common.engine_options import EngineOptions
from ..common.progress import Progress
from ..core.opened import OpenedModel, open_model
from ..device import cache_folder, hardware
from ..device.hardware import out_of_memory_explained
from ..device.precision import rounding_for
from . import calibration

log = logging.getLogger("headrace")

_HELD_OUT_TOKENS = 4096
_EVALUATION_TOKENS = 16_384
_METHOD_VERSION = 2  # blocks that another version of the method has tuned are not resumed


class QuantizeOptions(Options):
    method: Literal["rtn", "tuned"] = Field(
        default="tuned", description="rtn rounds to nearest. tuned learns the rounding, and takes far longer."
    )
    calibration: str | None = Field(
        default=None, min_length=1, description="Text to tune on; its end is held out. Unset: the model writes its own."
    )
    evaluation: str | None = Field(
        default=None, min_length=1, description="Text for the report, in place of held-out calibration text."
    )
    max_gb: Float | None = Field(
        default=None, gt=0, le=1e6, description="A size, within which the most sensitive matrices get more than 4 bits."
    )
    num_samples: Int = Field(default=128, ge=1, le=65_536, description="Sequences to tune on.")
    sequence_length: Int = Field(default=256, ge=8, le=8192, description="Tokens in each.")
    steps: Int = Field(default=100, ge=1, le=100_000, description="Of tuning, for each block.")
    seed: Int = Field(default=0, ge=0, lt=2**32, description="For the model's own text and the order of tuning.")
    overwrite: bool = Field(default=False, description="Replace a checkpoint, or an unfinished run of other settings.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        unused = {"num_samples", "steps", "max_gb", *["calibration"] * bool(self.evaluation)} & self.model_fields_set
        if self.method == "rtn" and unused:
            raise ValueError(f"{min(unused)} has no use here, as method rtn tunes nothing; leave it out")
        return self


def quantize(model: str, output: str, engine: EngineOptions, options: QuantizeOptions) -> dict[str, Any]:
    """`engine` says which model, and which of its matrices are rounded in what groups. Returns the report."""
    target = saving.check_target(output, options.overwrite)
    opened = open_model(model, EngineOptions(revision=engine.revision, tokenizer=engine.tokenizer))
    checkpoint = opened.checkpoint
    config = opened.checkpoint.config
    if options.method == "rtn" and engine.rounding not in (None, "nearest"):
        raise OptionError(
            f"rounding={engine.rounding!r} needs calibration, which method rtn has none of; leave one out"
        )
    rounding = (
        "nearest" if options.method == "rtn" else rounding_for(engine, hardware.open_device(None).platform != "cpu")
    )
    form = WeightFormat(
        jnp.float32, True, engine.group_size, engine.quantize_head, tuple(engine.keep_dense), rounding=rounding
    )
    form.check(config)
    if options.sequence_length > (limit := config.longest_sequence):
        raise OptionError(f"sequence_length={options.sequence_length} is above this model's {limit}; lower it")
    tuned = options.num_samples if options.method == "tuned" else 0
    texts = _read_texts(opened, options, tuned)
    tensors = Tensors(checkpoint)
    if tensors.packings or tensors.widened:
        raise CheckpointError(f"{model} is rounded already; run it as it is, or use `headrace convert`")
    most_bytes = math.ceil(options.max_gb * 1e9) if options.max_gb else None
    quantizer = Quantizer(tensors, form, options.steps if tuned else 0, options.seed, most_bytes)
    hardware.open_device(None)
    cache_folder.keep_programs()

    assert checkpoint.source is not None
    identity = options.model_dump(exclude={"calibration", "evaluation", "overwrite"})
    identity |= engine.model_dump(include={"group_size", "quantize_head", "keep_dense", "tokenizer"})
    identity |= {"model": fingerprint(checkpoint.source, tensors.files), "method version": _METHOD_VERSION}
    identity["rounding"] = rounding
    identity["text"] = [None if ids is None else hashlib.sha256(ids.tobytes()).hexdigest() for ids in texts]
    with open_journal(target, identity, options.overwrite) as journal, out_of_memory_explained():
        taught, tested = texts
        if taught is None:
            held = _held_out(options) if tested is None else 0

            def write() -> dict[str, np.ndarray]:
                log.info("No calibration text given, so the model writes its own")
                return {"ids": calibration.write_sequences(opened, tuned + held, options.sequence_length, options.seed)}

            taught, rest = np.split(journal.arrays("text", write)["ids"], [tuned])
            tested = rest if tested is None else tested
        assert tested is not None

        def weigh() -> dict[str, np.ndarray]:
            with Progress("Choosing bits", len(config.layers), "layer") as bar:
                chosen = quantizer.choose_bits(taught, lambda: bar.update(1))
            return {name: np.array(bits) for name, bits in chosen.items()}

        bits = {name: int(each) for name, each in journal.arrays("bits", weigh).items()} if most_bytes else {}
        with Progress("Rounding", quantizer.blocks, "block") as progress:

            def remember(name: str, make: Callable[[], dict[str, Rounded]]) -> dict[str, Rounded]:
                block = journal.block(name, make) if tuned else make()
                progress.update(1)
                return block

            quality = quantizer.run(taught, tested, bits, remember)
        original_bytes = tensors.size_in_bytes
        saving.save(quantizer.tensors(), tensors.config, checkpoint, opened.tokenizer_source, target, options.overwrite)
    sizes = {"original_bytes": original_bytes, "bytes": Tensors(open_checkpoint(str(target))).size_in_bytes}
    return {"output": str(target), "method": options.method, **sizes, **dataclasses.asdict(quality)}


def _held_out(options: QuantizeOptions) -> int:
    return min(-(-_HELD_OUT_TOKENS // options.sequence_length), options.num_samples)


def _read_texts(
    opened: OpenedModel, options: QuantizeOptions, tuned: int
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The sequences to tune on and to report on. None for those that the model is to write."""
    length = options.sequence_length
    taught = None
    tested = None
    if options.evaluation:
        tested = calibration.read_sequences(opened, options.evaluation, -(-_EVALUATION_TOKENS // length), length, 1)
    if options.calibration:
        held = 0 if options.evaluation else _held_out(options)
        found = calibration.read_sequences(opened, options.calibration, tuned + held, length, bool(tuned) + bool(held))
        kept = len(found) - -(-len(found) * held // (tuned + held))
        if kept < tuned:
            log.warning("%s has text for %d sequences to tune on, of the %d wanted", options.calibration, kept, tuned)
        taught = found[:kept]
        tested = found[kept:] if held else tested
    elif not tuned and tested is not None:
        taught = tested[:0]
    return taught, tested
