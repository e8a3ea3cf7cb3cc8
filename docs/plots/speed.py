"""Draws speed against KL from the JSON of `headrace bench latency --compare`: `speed.py OUT.png NAME=RUN.json ...`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

OURS = "#1f6fb2"
THEIRS = "#777777"


def main(output: str, *runs: str) -> None:
    points = {}  # by label, so a peer's type that ran twice shows once
    for each in runs:
        name, _, path = each.rpartition("=")
        run = json.loads(Path(path).read_text())
        speed = next(found for found in run["figures"] if found["name"].startswith("decoding"))
        loss = next(found for found in run["figures"] if found["name"].startswith("KL"))
        points[f"headrace\n{name}"] = loss["value"], speed["value"], OURS
        for peer, kl in loss["peers"].items():
            engine, _, kind = peer.partition(" ")
            points[f"{engine}\n{kind or name}"] = kl, speed["peers"][peer], THEIRS
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for label, (kl, rate, colour) in points.items():
        axes.scatter(kl, rate, color=colour, zorder=2)
        axes.annotate(label, (kl, rate), xytext=(6, 0), textcoords="offset points", va="center", color=colour, size=8)
    about = run["about"]
    axes.set_title(f"One request on {about['cores']} cores of {about['cpu']}", fontsize=10)
    axes.set_xlabel("KL from the original, in nats (lower is better)")
    axes.set_ylabel("Decoding, tokens a second")
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.set_xlim(right=1.1 * axes.get_xlim()[1])
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
