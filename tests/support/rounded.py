"""The dense weights that a tree of rounded ones stands for, worked out in NumPy from the documented formulas."""

import numpy as np
from headrace.checkpoints import saving


def hadamard(size):
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    return matrix / size**0.5


def codes_of(words, bits):
    data = np.ascontiguousarray(words).view(np.uint8).reshape(len(words), -1, bits, 4)
    if bits == 8:
        return data.reshape(len(words), -1).astype(int)
    fours = []
    for four in range(8):
        word, place = divmod(four * (bits - 4), 8)
        high = data[:, :, 4 + word] >> place & 2 ** (bits - 4) - 1 if bits > 4 else 0
        fours.append((data[:, :, four // 2] >> 4 * (four % 2) & 15) + 16 * high)
    return np.stack(fours, axis=2).reshape(len(words), -1).astype(int)


def dense(weight):
    if isinstance(weight, np.ndarray):
        return weight
    inputs = weight.shape[1]

    def wide(array):
        return np.repeat(np.asarray(array, float), inputs // array.shape[1], axis=1)

    if isinstance(weight, tuple):
        values = (weight.q - wide(weight.zeros)) * wide(weight.scales)
    else:
        coding, fields = weight.coding, {name: wide(a) for name, a in weight.fields.items() if name != "words"}
        codes = codes_of(weight.fields["words"], coding.bits)
        levels = np.array(coding.table)[codes] if coding.table else codes - coding.zero
        values = levels * fields["scales"] * fields.get("units", 1)
        values += fields.get("offsets", 0) * fields.get("offset_units", 1)
    if turn := weight.turn:
        values = (values.reshape(-1, turn.rotation) @ hadamard(turn.rotation)).reshape(-1, inputs) * np.asarray(
            turn.scales
        )
    return values if weight.order is None else values[:, np.argsort(weight.order)]


def represented(params):
    """By Hugging Face's names, for the oracle. Each expert is apart, as in Qwen3's files."""
    return {"model." * (name != "lm_head.weight") + name: dense(w) for name, w in saving.tensors_of(params)}
