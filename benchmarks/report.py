"""The benchmarks' table, and the README's plot: `python -m benchmarks.report table.json docs/speed.png`."""

import json
import sys
from pathlib import Path

PLOTTED = ("MLP step,", "ResNet-18 step,", "GPT-2", "RetinaNet step", "JPEG", "Confusion", "COCO")


def as_markdown(rows):
    def number(value):
        return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.995 else f"{value:#.2g}"

    lines = [
        "| Work | Compared with | polytrain | The other | Ratio | Quartiles | Target |",
        "|---|---|---|---|---|---|---|",
    ]
    for row in rows:
        target = (
            row["target"]
            and f"{number(row['target'])}, {'met' if row['ratio'] <= row['target'] else '**missed**'}"
        )
        costs = [f"{number(row[side])} {row['unit']}" for side in ("ours", "theirs")]
        cells = (
            row["work"],
            row["peer"],
            *costs,
            number(row["ratio"]),
            f"{number(row['low'])}-{number(row['high'])}" if row["low"] < row["high"] else "",
            target or "",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(rows, path):
    from matplotlib.figure import Figure

    def is_plotted(row):
        return row["work"].startswith(PLOTTED) or (
            "tune picks" in row["work"] and "candidates" not in row["peer"]
        )

    rows = sorted(filter(is_plotted, rows), key=lambda row: -row["ratio"])
    speeds = [1 / row["ratio"] for row in rows]
    spread = [
        [speed - 1 / row["high"], 1 / row["low"] - speed] for row, speed in zip(rows, speeds, strict=True)
    ]
    figure = Figure(figsize=(8, 0.27 * len(rows) + 0.8), layout="constrained")
    axes, colours = figure.add_subplot(), ["#2a7f62" if speed >= 1 else "#b5532a" for speed in speeds]
    labels = [f"{row['work']}: {row['peer']}" for row in rows]
    bars = axes.barh(
        labels, [speed - 1 for speed in speeds], left=1, color=colours, xerr=list(zip(*spread, strict=True))
    )
    axes.bar_label(bars, [f"{speed:.3g}×" for speed in speeds], padding=4, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlim=(0.4 * min(speeds), 2.5 * max(speeds)),
        xlabel="polytrain's speed over the peer's, on two CPU cores",
    )
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    plot(json.loads(Path(sys.argv[1]).read_text())["rows"], sys.argv[2])
