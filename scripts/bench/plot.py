"""Draws a sweep: one panel for each kind of figure, with the swept values evenly spaced."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...engine import OptionError
from .. import flags


class Panel(NamedTuple):
    title: str
    lines: dict[str, str]  # from a figure's key to its label


def check(path: str) -> None:
    if not path.lower().endswith((".png", ".svg", ".pdf")):
        raise OptionError(f"--plot={path} must end in .png, .svg or .pdf")
    flags.check_writable(path)


def draw(path: str, title: str, x_label: str, panels: Sequence[Panel], points: Sequence[Mapping[str, Any]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(3.8 * len(panels), 8), 3.2), layout="constrained")
    figure.suptitle(title, fontsize=9, parse_math=False)
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for series in dict.fromkeys(point.get("series", "") for point in points):
            own = [point for point in points if point.get("series", "") == series]
            for key, label in panel.lines.items():
                xs = [p["x"] if isinstance(p["x"], str) else f"{p['x']:g}" for p in own]
                axes.plot(xs, [p[key] for p in own], "o-", label=f"{series} {label}".strip() or None)
        axes.set(xlabel=x_label, ylabel=panel.title, ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize=8)
    figure.savefig(path, dpi=100)
