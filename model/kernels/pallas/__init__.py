"""Kernels for NVIDIA cards, written for Mosaic GPU. Its modules are slow to import, and need a recent JAX."""

from typing import NamedTuple


class Card(NamedTuple):
    """What the kernels are compiled for."""

    hopper: bool = True  # they may use its instructions, and not only Ampere's
    interpret: bool = False  # they run in the interpreter, with race detection
