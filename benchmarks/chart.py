"""Draw the README's chart from the first table in docs/benchmarks.md, so that the two cannot disagree."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| `(\w+)` \|[^|]*\|[^|]*ms \| ([\d.]+) \|[^|]*MiB \| ([\d.]+) \|", re.MULTILINE)


def main() -> None:
    names, *columns = zip(*ROW.findall((DOCS / "benchmarks.md").read_text()), strict=True)
    colors = ["tab:blue" if name.startswith("zero") else "darkgray" for name in names]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed"})
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for axis, title, ratios in zip(axes, ("Step time", "Peak memory per rank"), columns, strict=True):
        axis.bar_label(axis.barh(names, list(map(float, ratios)), color=colors), ratios, padding=3)
        axis.set(title=f"{title} / DDP's", xticks=[], xmargin=0.12)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.savefig(DOCS / "benchmark.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
