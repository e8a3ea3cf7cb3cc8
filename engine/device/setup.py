"""Settles how a model is held on its devices. All that can be refused is refused here, before a weight is read."""

import dataclasses
import logging
from typing import cast

import jax.numpy as jnp

from ...checkpoints.checkpoint import Checkpoint
from ...model.base.errors import CheckpointError, OptionError
from ...model.weights.params import Params
from ..common.engine_options import EngineOptions
from ..common.speculative_config import SpeculativeConfig
from . import hardware
from .layout import Layout
from .loading import DraftLoadable, Loadable, load
from .mesh import Mesh
from .planner import Planner
from .precision import Sample, settle
from .speculation.methods import choose_drafter, default_methods
from .state import DraftWeights
from .tower_plan import TowerSize

log = logging.getLogger("headrace")


@dataclasses.dataclass(frozen=True)
class Setup:
    model: Loadable[Params]
    draft: DraftLoadable | None
    layout: Layout
    speculative: SpeculativeConfig | None
    tower: TowerSize | None  # that the memory allows for

    def load_draft(self) -> DraftWeights:
        return load(cast(Loadable[Params], self.draft), self.layout.mesh) if self.draft else None

    def __str__(self) -> str:
        form = self.model.form
        backend = self.model.backend
        weights = "bfloat16" if form.narrow else jnp.dtype(form.dtype).name
        cache = jnp.dtype(backend.cache_dtype(form.dtype)).name
        precision = weights if weights == cache else f"{weights} weights in {cache}"
        if form.label:
            precision = f"{form.label} and {precision}"
        devices = self.layout.mesh.devices
        where = devices[0].device_kind
        if len(devices) > 1:
            where = f"each of {len(devices)} x {where}"
        drafts = f", drafting by {self.speculative.method}" if self.speculative else ""
        return f"{precision} on {where} with {backend}{drafts}: {self.layout}"


def plan(
    checkpoint: Checkpoint,
    options: EngineOptions,
    mesh: Mesh,
    memory: hardware.Memory,
    draft_checkpoint: Checkpoint | None,
    sample: Sample,
    tower: TowerSize | None,
) -> Setup:
    model = settle(checkpoint, options, mesh, memory, bool(mesh.grid), sample)
    if model.tensors and not (model.tensors.has_tower or (checkpoint.source and checkpoint.source.projectors)):
        tower = None

    def planner_for(speculative: SpeculativeConfig | None, **changes: object) -> tuple[Planner, DraftLoadable | None]:
        own = options.model_copy(update={"speculative_config": speculative, **changes})
        drafter, draft = choose_drafter(model, draft_checkpoint, own, mesh, memory, sample)
        shapes = draft.shapes() if draft else None
        return Planner(model.config, model.form, model.backend, own, memory, mesh, drafter, shapes, tower), draft

    if tower and not planner_for(options.speculative_config)[0].fits():
        tower = None
        if planner_for(options.speculative_config)[0].fits():
            log.warning("Images will be refused, as the vision tower does not fit in memory beside the cache")

    if options.enable_lora and model.config.experts and options.max_expert_lora_rank is None:
        roomy, _ = planner_for(options.speculative_config, max_expert_lora_rank=options.max_lora_rank)
        if roomy.holds_as_much_as(lambda: planner_for(options.speculative_config)[0]):
            options = options.model_copy(update={"max_expert_lora_rank": options.max_lora_rank})
        else:
            log.warning("Adapters of the routed experts will be refused for want of memory; see max_expert_lora_rank")

    # The first method that costs no context and no sequence, or else the last resort.
    speculative = options.speculative_config
    methods = [] if speculative else default_methods(model, options)
    if methods and options.enable_drafts:
        speculative = methods.pop()
    for method in methods:
        try:
            planner, draft = planner_for(method)
        except (CheckpointError, OptionError) as error:
            log.warning("The draft head is not used: %s", error)
            continue
        if planner.holds_as_much_as(lambda: planner_for(None)[0]):
            speculative = method
            break
    else:
        planner, draft = planner_for(speculative)
    layout = planner.plan()
    if layout.max_len == model.config.dual_chunk_from and not options.max_model_len:
        log.warning("dual_chunk_attention_config is not implemented, so the context ends where it would begin to act")
    return Setup(model, draft, layout, speculative, tower)
