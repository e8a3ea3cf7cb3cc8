"""Reads a checkpoint's `quantization_config`: the layout of its 4-bit, 8-bit or FP8 tensors, or why it is refused."""

import fnmatch
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from ..model.base.errors import CheckpointError, brief

_FIX = (
    "use an FP8 release, a 4- or 8-bit one (AWQ, GPTQ, compressed-tensors or AutoRound), "
    "or the full model with quantization='int4'"
)


@dataclass(frozen=True)
class Scheme:
    """The tensors say which modules are packed, and in what groups. This has only what they can't say."""

    layout: Literal["awq", "gptq", "compressed-tensors", "native", "fp8", "int8", "gguf"]
    zeros_minus_one: bool = False
    reordered: bool = False  # every packed module must come with its inputs' groups
    symmetric: tuple[tuple[str, bool], ...] = ()  # for compressed-tensors: by target, whether zero points may be absent
    block: tuple[int, int] | None = (
        None  # for FP8 and int8: the rows and columns that share a scale, if those are blocks
    )
    group_sizes: tuple[int, ...] = ()  # all that the config states
    widths: tuple[int, ...] = (4,)  # the bits that a packed module may have

    def needs_zeros(self, module: str) -> bool:
        """A checkpoint's patterns are not run. Where they could decide, zero points are required."""
        if self.layout != "compressed-tensors":
            return True
        named = [symmetric for target, symmetric in self.symmetric if _names(target, module)]
        return not all(named or [symmetric for _, symmetric in self.symmetric])


def _names(target: str, module: str) -> bool:
    """Covers plain names, and the patterns that are only names and `.*`."""
    pattern = target.removeprefix("re:").removesuffix("$").replace(".*", "*").replace("\\.", ".")
    return fnmatch.fnmatchcase(module, pattern)


def parse_scheme(settings: Any) -> Scheme | None:
    if not settings:
        return None
    if not isinstance(settings, Mapping):
        raise CheckpointError(f"quantization_config must be a JSON object, not {brief(settings)}")
    named = settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else None)
    method = str(named).lower().replace("_", "-")
    if method not in _PARSERS:
        raise CheckpointError(f"checkpoints quantised with {brief(named)} are not implemented; {_FIX}")
    try:
        group_sizes = tuple(sorted(set(_stated(settings, ("group_size", "q_group_size")))))
        return replace(_PARSERS[method](settings), group_sizes=group_sizes)
    except (AttributeError, KeyError, TypeError):
        raise CheckpointError(f"the quantization_config of this {method} checkpoint is misshapen; repair it") from None


def _stated(settings: Mapping[str, Any], keys: tuple[str, ...]) -> Iterator[int]:
    """With those of the modules that have settings of their own."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _stated(value, keys)
        elif key in keys and type(value) is int and value > 0:
            yield value


def _widths(settings: Mapping[str, Any]) -> tuple[int, ...]:
    stated = {bits for bits in _stated(settings, ("bits", "num_bits")) if bits in (4, 8)}
    return tuple(sorted(stated)) or (4,)


def _require(settings: Mapping[str, Any], **allowed: tuple[Any, ...]) -> None:
    """A setting that is absent or null passes."""
    for key, values in allowed.items():
        value = settings.get(key)
        if value not in (None, {}, []) and (value.lower() if isinstance(value, str) else value) not in values:
            raise CheckpointError(f"quantisation with {key}={brief(value)} is not implemented; {_FIX}")


def _awq(settings: Mapping[str, Any]) -> Scheme:
    _require(settings, bits=(4,), w_bit=(4,), version=("gemm",), format=("gemm",), backend=("autoawq", "auto"))
    return Scheme("awq")


def _gptq(settings: Mapping[str, Any]) -> Scheme:
    formats = ("gptq", "gptq_v2")
    _require(settings, bits=(4, 8), checkpoint_format=formats, format=formats, pack_dtype=("int32",))
    _require(settings, is_marlin_format=(False,), adapter=(), rotation=())
    for override in (settings.get("dynamic") or {}).values():
        _require(override or {}, bits=(4, 8))
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    return Scheme("gptq", version.lower() == "gptq", reordered=bool(settings.get("desc_act")), widths=_widths(settings))


def _auto_round(settings: Mapping[str, Any]) -> Scheme:
    layouts = {
        "auto_round": Scheme("gptq"),
        "auto_round:gptqmodel": Scheme("gptq"),
        "auto_round:auto_gptq": Scheme("gptq", zeros_minus_one=True),
        "auto_round:auto_awq": Scheme("awq"),
    }
    _require(settings, bits=(4,), data_type=("int",), act_bits=(16, 32), rotation_config=(), hadamard_config=())
    _require(settings, packing_format=tuple(layouts), static_kv_dtype=(), static_attention_dtype=())
    for override in (settings.get("extra_config") or {}).values():
        _require(override, bits=(4, 16, 32), act_bits=(16, 32))
        if override.get("bits", 4) == 4:
            _require(override, data_type=("int",))
    if not settings.get("packing_format"):
        raise CheckpointError(
            f"this AutoRound checkpoint has no packing_format, so its zero points are unclear; {_FIX}"
        )
    return layouts[settings["packing_format"].lower()]


def _fp8(settings: Mapping[str, Any]) -> Scheme:
    _require(settings, fmt=("e4m3", "e5m2"))
    return Scheme("fp8", block=_block(settings.get("weight_block_size")))


def _modelopt(settings: Mapping[str, Any]) -> Scheme:
    _require(settings.get("quantization") or settings, quant_algo=("fp8", "fp8_per_channel_per_token"))
    return Scheme("fp8")


def _block(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    if len(size) != 2 or not all(type(side) is int and side > 0 for side in size):
        raise CheckpointError(f"an FP8 block's size must be two whole numbers above 0, not {brief(size)}")
    return size[0], size[1]


def _compressed_fp8(settings: Mapping[str, Any]) -> Scheme:
    _require(settings, transform_config=())
    _require(settings.get("sparsity_config") or {}, format=("dense",))
    blocks = set()
    for group in (settings.get("config_groups") or {}).values():
        _require(group["weights"], num_bits=(8,), type=("float",), symmetric=(True,))
        _require(group["weights"], strategy=("tensor", "channel", "block"))
        blocks.add(_block(group["weights"].get("block_structure")))
    if len(blocks) > 1:
        raise CheckpointError(f"FP8 with several sizes of block is not implemented; {_FIX}")
    return Scheme("fp8", block=blocks.pop() if blocks else None)


def _compressed_int8(settings: Mapping[str, Any]) -> Scheme:
    _require(settings, transform_config=())
    _require(settings.get("sparsity_config") or {}, format=("dense",))
    for group in (settings.get("config_groups") or {}).values():
        _require(group["weights"], num_bits=(8,), type=("int",), symmetric=(True,), strategy=("tensor", "channel"))
    return Scheme("int8")


def _compressed_tensors(settings: Mapping[str, Any]) -> Scheme:
    if settings.get("format") == "int-quantized":
        return _compressed_int8(settings)
    if settings.get("format") in ("float-quantized", "naive-quantized"):
        return _compressed_fp8(settings)
    _require(settings, format=("pack-quantized",), transform_config=(), kv_cache_scheme=())
    _require(settings.get("sparsity_config") or {}, format=("dense",))
    groups = list((settings.get("config_groups") or {}).values())
    symmetric = []
    for group in groups:
        _require(group, format=("pack-quantized",), input_activations=(), output_activations=())
        _require(group.get("weights"), num_bits=(4, 8), type=("int",), strategy=("group", "channel"))
        symmetric += [(str(t), group["weights"].get("symmetric", True)) for t in group.get("targets") or ["Linear"]]
    reordered = bool(groups) and all(group["weights"].get("actorder") in ("group", "dynamic", True) for group in groups)
    return Scheme("compressed-tensors", reordered=reordered, symmetric=tuple(symmetric), widths=_widths(settings))


_PARSERS = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
}
