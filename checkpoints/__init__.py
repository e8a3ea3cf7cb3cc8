"""Reads and writes model files. The modules below this package are internal."""

from ..model.weights.lora import merge_lora
from .adapters import load_lora, save_lora
from .weights import load_params, save_params

__all__ = ["load_lora", "load_params", "merge_lora", "save_lora", "save_params"]
