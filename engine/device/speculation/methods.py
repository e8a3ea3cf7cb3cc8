"""Turns `speculative_config` into a drafter, and the weights that it needs."""

from ....checkpoints.checkpoint import Checkpoint
from ....model.base.errors import OptionError
from ....model.weights.params import DraftHead, Params
from ....model.weights.specs import describe_draft_head
from ...common.engine_options import EngineOptions
from ...common.speculative_config import SpeculativeConfig
from ..hardware import Memory
from ..loading import DraftLoadable, Loadable
from ..mesh import Mesh
from ..precision import Sample, settle
from .draft_model import DraftModel
from .drafter import Drafter
from .mtp import Mtp
from .ngram import Ngram

# The options that concern the model's own weights, and not those of a draft model.
_OWN_OPTIONS = (
    "rounding",
    "group_size",
    "quantize_head",
    "keep_dense",
    "int8_head",
    "int8_activations",
    "speculative_config",
    "enable_drafts",
)


def default_methods(model: Loadable[Params], options: EngineOptions) -> list[SpeculativeConfig]:
    """For an engine with no `speculative_config`, best first."""
    if model.config.headless and options.enable_drafts:
        raise OptionError("this model only embeds, and so has no use for enable_drafts; leave it unset")
    if model.config.headless or not options.wants_drafts(model.backend.batch_invariant):
        return []
    lookup = SpeculativeConfig(method="ngram")
    return [SpeculativeConfig(method="mtp"), lookup] if model.tensors and model.tensors.draft_head else [lookup]


def choose_drafter(
    model: Loadable[Params],
    draft_checkpoint: Checkpoint | None,
    options: EngineOptions,
    mesh: Mesh,
    memory: Memory,
    sample: Sample,
) -> tuple[Drafter | None, DraftLoadable | None]:
    if (config := options.speculative_config) is None:
        return None, None
    greedy = config.draft_sample_method == "greedy"
    if config.method == "mtp":
        return Mtp(greedy=greedy), _draft_head(model, config, mesh)
    if draft_checkpoint is None:
        shortest, longest = config.lookup_lengths
        return Ngram(shortest=shortest, longest=longest), None

    tp_size = config.draft_tensor_parallel_size or 1
    if tp_size not in (1, mesh.tp_size):
        raise OptionError(f"draft_tensor_parallel_size={tp_size} must be 1 or the model's own, which is {mesh.tp_size}")
    most = draft_checkpoint.config.longest_sequence
    max_len = config.max_model_len or most
    if max_len > most:
        raise OptionError(f"speculative_config's max_model_len={max_len} is above the draft model's {most}; lower it")
    shared = {name: value for name, value in options.settings().items() if name not in _OWN_OPTIONS}
    shared["quantization"] = config.quantization
    shared["max_model_len"] = min(max_len, options.max_model_len or max_len)
    draft = settle(draft_checkpoint, EngineOptions(**shared), mesh, memory, tp_size > 1, sample)
    drafter = DraftModel(
        config=draft.shapes().config,
        backend=draft.backend,
        max_len=max_len,
        packed=draft.form.any_packed,
        greedy=greedy,
    )
    return drafter, draft


def _draft_head(model: Loadable[Params], config: SpeculativeConfig, mesh: Mesh) -> Loadable[DraftHead]:
    vocab_size = config.draft_vocab_size
    if "deltanet" not in model.config.mixers:
        raise OptionError(
            "speculative_config's method 'mtp' is implemented for Qwen3.5 alone; use 'ngram' or 'draft_model'"
        )
    if vocab_size and (vocab_size > model.config.vocab_size or vocab_size % mesh.tp_size):
        raise OptionError(
            f"draft_vocab_size={vocab_size} must be at most the model's {model.config.vocab_size} ids, "
            "and a multiple of tensor_parallel_size"
        )
    return Loadable(
        describe_draft_head(model.config, vocab_size), model.tensors, model.form, model.backend, model.places
    )
