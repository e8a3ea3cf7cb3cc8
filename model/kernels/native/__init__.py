"""Kernels for CPUs: Python that llvmlite compiles for this processor, and that XLA calls inside the jitted step.

A vector's lanes are different outputs, and each lane adds its terms in one fixed order. Threads share a sum
only at fixed places, and no rounding depends on the number of rows. So a row has the same bits in any batch.

| Modules | Job |
|---|---|
| `values`, `buffers`, `code`, `maths` | The small language that kernels are written in |
| `isa`, `compiler`, `ffi` | Instruction sets, machine code, and XLA's calling convention |
| `crew`, `threads`, `recording` | The threads that share loops, and a log of their turns |
| `panels`, `memory` | The weights' layout, and their pages |
| `products`, `arithmetic`, `codes`, `dots`, `lora` | Products with matrices |
| `norm`, `logits`, `reductions`, `sampling`, `noise` | The other kernels that work on each row alone |
| `experts` | Routing, and the grouped products |
| `attention`, `segments`, `softmax`, `pages`, `rope`, `deltanet`, `runs` | The token mixers |
"""
