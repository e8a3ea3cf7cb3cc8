"""Draws speed.png from the JSON of `headrace bench latency --compare`: `python speed.py OUT.png RUN.json ...`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

COLOURS = {"headrace": "#1f6fb2", "llama_cpp": "#8c8c8c", "transformers": "#c8c8c8"}


def main(output: str, *paths: str) -> None:
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    for axes, path in zip(figure.subplots(1, len(paths), squeeze=False)[0], paths, strict=True):
        run = json.loads(Path(path).read_text())
        about = run["about"]
        decoding = next(each for each in run["figures"] if each["name"].startswith("decoding"))
        speeds = {"headrace": decoding["value"]} | dict(sorted(decoding["peers"].items()))
        names = [name.replace("_", ".") for name in speeds]
        bars = axes.bar(names, list(speeds.values()), color=[COLOURS[name] for name in speeds])
        axes.bar_label(bars, fmt="%.3g")
        requests = "1 request" if about["batch_size"] == 1 else f"{about['batch_size']} requests"
        axes.set_title(f"{about.get('quantization', 'default flags')}, {requests}", fontsize=10)
        axes.tick_params(labelsize=7.5, left=False, labelleft=False)
        axes.margins(y=0.15)
        axes.spines[["left", "top", "right"]].set_visible(False)
    figure.suptitle(
        f"Decoding, tokens a second: {about['model']} on {about['cores']} cores of {about['cpu']}", fontsize=10
    )
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
