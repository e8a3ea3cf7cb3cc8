"""Turns timed trials into a tuning. What is in use stays, unless something else is clearly faster."""

import collections
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ....model.kernels.pallas.tuning import TunedProduct, Tuning
from . import parity
from .trials import HEAD_ROWS, MANY_ROWS

_MARGIN = 0.97  # the share of the time in use that a rival must get under
MOST_HEAD_KL = 1e-3

Trials = Sequence[dict[str, Any]]


def _timed(trials: Trials, **wanted: Any) -> list[dict[str, Any]]:
    return [t for t in trials if "microseconds" in t and all(t.get(name) == value for name, value in wanted.items())]


def _time(trial: dict[str, Any]) -> float:
    return trial["microseconds"]


def products(matrices: Iterable[Trials], tuning: Tuning) -> tuple[TunedProduct, ...]:
    """Entries for other models' matrices are kept."""
    entries = {entry.product: entry for entry in tuning.products}
    for trials in matrices:
        for in_use in _timed(trials, in_use=True):
            best = min(_timed(trials, rows=in_use["rows"], in_use=False), key=_time, default=in_use)
            if _time(best) < _MARGIN * _time(in_use):
                entry = TunedProduct.model_validate(best["entry"])
                entries[entry.product] = entry
    return tuple(entries.values())


def _kernel_wins(matrices: Sequence[Trials], rows: int) -> bool | None:
    """Over all the matrices together. None if a time is missing."""
    kernel = rival = 0.0
    for trials in matrices:
        ours = [_time(trial) for trial in _timed(trials, rows=rows) if "entry" in trial]
        theirs = [_time(trial) for trial in _timed(trials, rows=rows, entry=None)]
        if not ours or not theirs:
            return None
        kernel += min(ours)
        rival += min(theirs)
    return kernel < rival if matrices else None


def _last_win(wins: dict[int, bool | None], least: int, current: int) -> int:
    """The most rows up to which every count wins."""
    if not wins or None in wins.values():
        return current
    for rows, won in sorted(wins.items()):
        if not won:
            break
        least = rows
    return least


def most_kernel_rows(matrices: Sequence[Trials], tuning: Tuning) -> int:
    wins = {rows: _kernel_wins(matrices, rows) for rows in MANY_ROWS}
    return _last_win(wins, MANY_ROWS[0] // 2, tuning.most_kernel_rows)


class Head(NamedTuple):
    """The 8-bit head beside the exact one, for the fewest rows."""

    microseconds: float
    exact_microseconds: float
    kl: float

    @property
    def worthwhile(self) -> bool:
        return self.microseconds < _MARGIN * self.exact_microseconds and self.kl <= MOST_HEAD_KL


def head(heads: Sequence[Trials], losses: Trials) -> Head | None:
    """None if a figure is missing."""
    trials = [trial for each in heads for trial in _timed(each)]
    fewest = min((trial["rows"] for trial in trials), default=0)
    rounded = [_time(trial) for trial in _timed(trials, rows=fewest) if "entry" in trial]
    exact = [_time(trial) for trial in _timed(trials, rows=fewest, entry=None)]
    if not (rounded and exact and losses):
        return None
    return Head(min(rounded), min(exact), statistics.mean(loss["kl"] for loss in losses))


def most_int8_head_rows(heads: Sequence[Trials], tuning: Tuning) -> int:
    return _last_win({rows: _kernel_wins(heads, rows) for rows in HEAD_ROWS}, 0, tuning.most_int8_head_rows)


def most_spread_delta_rows(trials: Trials, tuning: Tuning) -> int:
    wins = {}
    for rows in {trial["rows"] for trial in trials}:
        narrow, spread = (_timed(trials, rows=rows, fields={"most_spread_delta_rows": most}) for most in (0, rows))
        wins[rows] = _time(spread[0]) < _time(narrow[0]) if narrow and spread else None
    return _last_win(wins, 0, tuning.most_spread_delta_rows)


def attention(trials: Trials, tuning: Tuning) -> dict[str, int]:
    """By the geometric mean over the contexts, among the settings that were timed in all of them."""
    times = collections.defaultdict(list)
    for trial in _timed(trials):
        times[tuple(trial["fields"].items())].append(_time(trial))
    contexts = len({(trial["rows"], trial["tokens"]) for trial in trials})
    means = {fields: statistics.geometric_mean(each) for fields, each in times.items() if len(each) == contexts}
    in_use = ("attention_blocks", tuning.attention_blocks), ("most_attention_splits", tuning.most_attention_splits)
    return dict(_clear_best(means, in_use) if in_use in means else in_use)


def records(trials: Trials, tuning: Tuning) -> dict[str, int]:
    """The number that is best for the most rows, and the fewest rows from which it beats writing in every step."""
    times: dict[int, dict[int, float]] = collections.defaultdict(dict)
    for trial in _timed(trials):
        times[trial["rows"]][trial["fields"]["lazy_records"]] = _time(trial)
    if not times or len(_timed(trials)) < len(trials) or len({len(each) for each in times.values()}) > 1:
        return {}
    fewest = max(times)
    best = _clear_best(times[fewest], tuning.lazy_records)
    for rows in sorted(times, reverse=True):
        if times[rows][best] >= times[rows][0]:
            break
        fewest = rows
    return {"lazy_records": best, "fewest_lazy_rows": fewest} if best else {"lazy_records": 0}


def loops(results: dict[str, dict[str, Any] | None], in_use: str) -> str | None:
    """Among the variants that ran as asked and agree with XLA. None if there is none."""
    times = {
        name: result["greedy_ms"] + result["sampled_ms"]
        for name, result in results.items()
        if result and parity.agrees(result) and result["loops"] == name
    }
    return _clear_best(times, in_use) if times else None


def _clear_best(times: dict[Any, float], in_use: Any) -> Any:
    best = min(times, key=times.__getitem__)
    return in_use if in_use in times and times[best] >= _MARGIN * times[in_use] else best
