"""What a model is: its shape, and the mapping to that from each family's `config.json`."""

from .config import AttentionConfig, DeltaNetConfig, Mixer, ModelConfig

__all__ = ["AttentionConfig", "DeltaNetConfig", "Mixer", "ModelConfig"]
