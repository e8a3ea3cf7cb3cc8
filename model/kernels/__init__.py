"""The hot operations. Each has one contract, a plain JAX version that is the reference, and maybe a Pallas version.

Two conventions spare a decode step the small kernels that would sit between the large ones:

- A projection gives `parts`: [parts, rows, out], which the next operation adds up.
- A result may have spare rows at its end, up to the multiple of 8 that a product needs. They hold anything.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kernels:
    """Which version of each operation a step is compiled with."""

    gpu: bool = False  # the plain versions take few large bites on a GPU, and cache-sized ones on a CPU
    pallas: frozenset[str] = frozenset()  # the Pallas kernels in use, by their names in `select.KERNELS`
    interpret: bool = False  # run those in the interpreter, with race detection
    hopper: bool = True  # they may use its instructions, and not only Ampere's
    split: bool = False  # the step runs on each device of a mesh, with that device's part of the model


XLA = Kernels()
