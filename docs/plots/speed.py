"""Draws speed against KL from the JSON of `headrace bench latency --compare`: `speed.py OUT.png NAME=RUN.json ...`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

OURS = "#1f6fb2"
THEIRS = "#777777"


def main(output: str, *runs: str) -> None:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for each in runs:
        name, _, path = each.rpartition("=")
        run = json.loads(Path(path).read_text())
        speed = next(found for found in run["figures"] if found["name"].startswith("decoding"))
        loss = next(found for found in run["figures"] if found["name"].startswith("KL"))
        points = [(f"headrace {name}", loss["value"], speed["value"], OURS)]
        points += [(peer, kl, speed["peers"][peer], THEIRS) for peer, kl in loss["peers"].items()]
        for label, kl, rate, colour in points:
            axes.scatter(kl, rate, color=colour, zorder=2)
            axes.annotate(label, (kl, rate), xytext=(6, -3), textcoords="offset points", color=colour, fontsize=8)
    about = run["about"]
    axes.set_title(f"One request on {about['cores']} cores of {about['cpu']}", fontsize=10)
    axes.set_xlabel("KL from the original, in nats (lower is better)")
    axes.set_ylabel("Decoding, tokens a second")
    axes.set_ylim(bottom=0)
    axes.set_xlim(right=1.25 * axes.get_xlim()[1])
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
