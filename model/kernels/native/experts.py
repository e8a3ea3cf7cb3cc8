"""A mixture of experts: routing, the grouped products, and the sum by shares.

A *pair* is a row and an expert that it chose. Pairs are sorted by expert, with no padding, and a *group* is some of one
expert's. So an expert that no row chose costs nothing, and a pair's result doesn't depend on the others in its group.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ...backend import Context
from ...config import Activation, ExpertsConfig
from ...weights.adapters import NO_ADAPTER
from ...weights.params import Experts
from . import ffi, lora, maths, products
from .arithmetic import Arithmetic
from .buffers import Buffer, Lanes
from .code import Kernel
from .ffi import Cpu
from .panels import PANEL, Format, Panels
from .products import MOST_ROWS
from .values import LANES, Value, maximum, minimum

# The fields of a group, and the two counts of a step.
_EXPERT, _FIRST, _COUNT = range(3)
_GROUPS, _PAIRS = range(2)


def mixture(
    p: Experts,
    scores: jax.Array,
    x: jax.Array,
    context: Context,
    arithmetic_of: Callable[[Panels], type[Arithmetic]],
    cpu: Cpu,
) -> jax.Array:
    """`Backend.experts`."""
    config = context.layer.experts
    activation = context.layer.activation
    assert config is not None and context.batch is not None
    slots = context.batch.slots
    rows, hidden = x.shape
    pairs = rows * config.chosen
    most_groups = min(config.count, pairs) + pairs // MOST_ROWS
    outputs = (
        ffi.floats(rows, config.chosen),
        ffi.ints(rows, config.chosen),
        ffi.ints(pairs),
        ffi.ints(most_groups, 3),
        ffi.ints(2),
    )
    shares, places, sources, groups, counts = ffi.call(route, cpu, [scores, slots, p.scales], outputs, config=config)

    def multiply(x: jax.Array, sources: jax.Array | None, weight: Any, gate: Activation | None) -> jax.Array:
        arithmetic = arithmetic_of(weight)
        width = weight.shape[0] // config.count // (2 if gate else 1)
        inputs = products.in_groups(x, weight), products.turn_scales(weight), sources, groups, counts, weight.data
        outputs = ffi.floats(pairs, width), products.room_to_prepare(pairs, weight, arithmetic)
        constants: dict[str, Any] = products.constants_of(weight, arithmetic) | {"gate": gate, "width": width}
        return ffi.call(grouped_product, cpu, inputs, outputs, **constants)[0]

    if p.gate_up.low_rank and p.down.low_rank:
        inputs = [context.adapter_places, sources, groups, counts]
        (adapters,) = ffi.call(place_pairs, cpu, inputs, [ffi.ints(pairs)], experts=config.count)
        both = multiply(x, sources, p.gate_up.weight, None)
        both = lora.add_low_rank(both, x.at[sources].get(mode="clip"), p.gate_up.low_rank, adapters, cpu)
        gated = products.gated(both, activation, cpu)
        results = lora.add_low_rank(multiply(gated, None, p.down.weight, None), gated, p.down.low_rank, adapters, cpu)
    else:
        if config.width % PANEL:
            gated = products.gated(multiply(x, sources, p.gate_up.weight, None), activation, cpu)
        else:
            gated = multiply(x, sources, p.gate_up.weight, activation)
        results = multiply(gated, None, p.down.weight, None)
    return ffi.call(add_shares, cpu, [results, slots, shares, places], [x], hidden=hidden)[0]


def route(
    k: Kernel,
    scores: Buffer,
    slots: Buffer,
    scales: Buffer | None,
    shares: Buffer,
    places: Buffer,
    sources: Buffer,
    groups: Buffer,
    counts: Buffer,
    *,
    config: ExpertsConfig,
) -> None:
    """`places` says where each pair is, and `sources` has the row at each place. At first `places` has the experts."""
    for row in k.parallel(slots.shape[0], grain=8):
        with k.when(slots[row] >= 0):
            _choose(k, scores.at(row), places.at(row), config)
            _share_out(k, scores.at(row), places.at(row), scales, shares.at(row), config)
    for _ in k.parallel(1):
        _sort(k, slots, places, sources, groups, counts, config)


def _choose(k: Kernel, scores: Buffer, chosen: Buffer, config: ExpertsConfig) -> None:
    """The best first, and of equals the first."""
    left = k.scratch(config.count)
    maths.copy(k, scores, left, config.count)
    for rank in k.range(config.chosen):
        best = k.variable(0)
        peak = k.variable(left[0])
        for expert in k.range(1, config.count):
            with k.when(left[expert] > peak):
                best.set(expert)
                peak.set(left[expert])
        chosen[rank] = best
        left[best] = -math.inf


def _share_out(
    k: Kernel, scores: Buffer, chosen: Buffer, scales: Buffer | None, shares: Buffer, config: ExpertsConfig
) -> None:
    """A score that isn't finite spoils all of the shares."""
    masses = k.scratch(config.count)
    of_all = k.variable(k.zeros())
    spoiled = k.variable(k.zeros())
    for lanes in k.vectors(config.count):
        mass = maths.exp(k, scores[lanes] - scores[chosen[0]])
        masses[lanes] = mass
        of_all.set(of_all + maths.masked(k, mass, lanes, 0.0))
        spoiled.set(spoiled + scores[lanes] * 0)
    total = k.variable(maths.lane_sum(spoiled if config.normalised else spoiled + of_all))
    for rank in k.range(config.chosen) if config.normalised else ():
        total.set(total + masses[chosen[rank]])
    for rank in k.range(config.chosen):
        share = masses[chosen[rank]] / total
        shares[rank] = share if scales is None else share * scales[chosen[rank]]


def _sort(
    k: Kernel, slots: Buffer, places: Buffer, sources: Buffer, groups: Buffer, counts: Buffer, config: ExpertsConfig
) -> None:
    """A counting sort."""

    def live_pairs() -> Iterator[tuple[Value, Value]]:
        for row in k.range(slots.shape[0]):
            with k.when(slots[row] >= 0):
                for rank in k.range(config.chosen):
                    yield row, rank

    sizes = k.scratch(config.count, dtype=np.int32)
    maths.fill(k, sizes, config.count, 0)
    for row, rank in live_pairs():
        sizes[places[row, rank]] += 1

    next_places = k.scratch(config.count, dtype=np.int32)
    group = k.variable(0)
    place = k.variable(0)
    for expert in k.range(config.count):
        size = sizes[expert]
        next_places[expert] = place
        with k.when(size > 0):
            height = products.equal_height(size)
            for done in k.range(0, size, height):
                groups[group, _EXPERT] = expert
                groups[group, _FIRST] = place + done
                groups[group, _COUNT] = minimum(size - done, height)
                group.set(group + 1)
        place.set(place + size)
    counts[_GROUPS] = group
    counts[_PAIRS] = place

    for row, rank in live_pairs():
        expert = places[row, rank]
        places[row, rank] = next_places[expert]
        sources[next_places[expert]] = row
        next_places[expert] += 1


def place_pairs(
    k: Kernel, by_row: Buffer, sources: Buffer, groups: Buffer, counts: Buffer, by_pair: Buffer, *, experts: int
) -> None:
    """From each row's place in the table of adapters, each sorted pair's."""
    for _ in k.parallel(1):
        for pair in k.range(by_pair.shape[0]):
            by_pair[pair] = NO_ADAPTER
        for index in k.range(counts[_GROUPS]):
            group = groups.at(index)
            for pair in k.range(group[_FIRST], group[_FIRST] + group[_COUNT]):
                place = by_row[sources[pair]]
                with k.when(place >= 0):
                    by_pair[pair] = place * experts + group[_EXPERT]


def grouped_product(
    k: Kernel,
    x: Buffer,
    scales: Buffer | None,
    sources: Buffer | None,
    groups: Buffer,
    counts: Buffer,
    weights: Buffer,
    out: Buffer,
    prepared: Buffer,
    *,
    layout: Format,
    arithmetic: type[Arithmetic],
    rotation: int,
    gate: Activation | None,
    width: int,
) -> None:
    """Each pair gets `width` outputs. With no `sources`, x has a row for each pair."""
    way = arithmetic(layout)
    columns = weights.shape[1]  # the weights' groups of inputs
    x = x.view(None, columns, layout.group)
    prepared = prepared.view(columns, prepared.shape[1], way.row_size)
    whole_panels = width % PANEL == 0  # or else an expert begins and ends anywhere in one
    panels = width // PANEL if whole_panels else width // PANEL + 2

    for pair in k.parallel(counts[_PAIRS]):
        row = pair if sources is None else sources[pair]
        products.prepare_row(k, way, x.at(row), scales, rotation, prepared, pair)

    for turn in k.parallel(counts[_GROUPS] * panels):
        group = groups.at(turn // panels)
        start = group[_EXPERT] * (2 * width if gate else width)
        panel = start // PANEL + turn % panels
        shift = panel * PANEL - start
        with k.when(shift < width):
            results = products.panel_results(
                k, way, prepared, group[_FIRST], group[_COUNT], weights, panel, gate, panels
            )
            for pair, lanes, result in results:
                if whole_panels:
                    out[pair, lanes + shift] = result
                else:
                    _store_within(k, out.at(pair), lanes.start + shift, result, width)


def _store_within(k: Kernel, out: Buffer, start: Value, vector: Value, width: int) -> None:
    lanes = k.scratch(LANES)
    lanes[Lanes(0)] = vector
    for column in k.range(maximum(start, 0), minimum(start + LANES, width)):
        out[column] = lanes[column - start]


def add_shares(
    k: Kernel, results: Buffer, slots: Buffer, shares: Buffer, places: Buffer, out: Buffer, *, hidden: int
) -> None:
    for row in k.parallel(slots.shape[0]):
        maths.fill(k, out.at(row), hidden, 0)
        with k.when(slots[row] >= 0):
            for rank in k.range(shares.shape[1]):
                share = shares[row, rank]
                result = results.at(places[row, rank])
                for lanes in k.vectors(hidden):
                    out[row, lanes] = k.fma(result[lanes], share, out[row, lanes])
