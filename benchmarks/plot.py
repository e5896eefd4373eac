"""Draw a benchmark's JSON lines beside the peers: scan.py's against S, or train.py's as a bar for each model."""

import argparse
import json
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, StrMethodFormatter

from harness.runner import Record

PANELS = {
    "forward_ms": "Forward (ms)",
    "both_ms": "Forward and backward (ms)",
    "peak_mib": "Peak memory above the inputs (MiB)",
}
BARS = {  # the rows of train.py that are drawn, with their labels and colours
    "siso": ("SISO, this package", "tab:blue"),
    "peer-siso": ("SISO, mamba_ssm", "tab:orange"),
    "mimo": ("MIMO, this package", "tab:blue"),
    "peer-mimo": ("MIMO, mamba_ssm", "tab:orange"),
    "llama+compiled": ("Llama in transformers, compiled", "tab:gray"),
}


def draw_panel(axes: Axes, key: str, records: list[Record]) -> None:
    ours = [(r["case"]["S"], r[key]) for r in records if key in r]
    peer = [(r["case"]["S"], r["peer"][key]) for r in records if key in r.get("peer", {})]
    for points, style, label in ((ours, "o-", "mamba3"), (peer, "s", "mamba_ssm")):
        axes.plot([S for S, _ in points], [value for _, value in points], style, label=label)
    axes.set(title=PANELS[key], xlabel="S (tokens)")
    if ours:
        axes.set_xscale("log", base=2)
        axes.set_yscale("log")
        axes.minorticks_off()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(lambda S, _: f"{S / 1024:g}K" if S >= 1024 else f"{S:g}")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.grid(alpha=0.3)
    axes.legend()


def draw_lengths(records: list[Record]) -> Figure:
    figure = Figure(figsize=(12, 4), dpi=120, layout="constrained")
    for index, key in enumerate(PANELS, start=1):
        draw_panel(figure.add_subplot(1, len(PANELS), index), key, records)
    shape = "B = {B}, H = {H}, P = {P}, N = {N}, R = {R}, {dtype}".format(**records[0]["case"])
    figure.suptitle(f"{shape}, on {records[0]['card']}")
    peers = [r["peer"] for r in records if "peer" in r]
    if sources := {("recorded from " if peer["recorded"] else "") + peer["source"] for peer in peers}:
        figure.supxlabel(f"mamba_ssm: {'; '.join(sorted(sources))}", fontsize="small")
    return figure


def draw_bars(axes: Axes, title: str, values: dict[str, float], digits: str) -> None:
    """One bar for each row in `values`, labelled with three significant digits."""
    labels, colours = zip(*(BARS[row] for row in values), strict=True)
    bars = axes.barh(labels, list(values.values()), color=colours)
    axes.bar_label(bars, [format(float(f"{value:.3g}"), digits) for value in values.values()], padding=3)
    axes.set(title=title, xticks=[])
    axes.margins(x=0.15)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw_training(records: list[Record]) -> Figure:
    """The models that ran at the first record's size and shape."""
    first = records[0]
    found = {r["row"]: r for r in records if all(r[key] == first[key] for key in ("size", "B", "S"))}
    rows = {row: found[row] for row in BARS if row in found}
    speeds = {row: r["B"] * r["S"] / r["ms"] * 1e3 for row, r in rows.items()}
    panels = [("Tokens a second (higher is better)", speeds, ",.0f")]
    if peaks := {row: r["peak_gib"] for row, r in rows.items() if "peak_gib" in r}:
        panels.append(("Peak memory in GiB (lower is better)", peaks, ".1f"))
    figure = Figure(figsize=(10, 3.4), dpi=120, layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True):
        draw_bars(axes, *panel)
    figure.axes[0].invert_yaxis()
    figure.suptitle("Forward and backward of a {size} model in bfloat16, {B} × {S:,} tokens, on {card}".format(**first))
    if sources := {r["recorded_from"] for r in rows.values() if "recorded_from" in r}:
        figure.supxlabel(f"mamba_ssm: recorded from {'; '.join(sorted(sources))}", fontsize="small")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="JSON lines of train.py, or of scan.py with the suite `lengths`")
    parser.add_argument("image", type=Path, help="the file to write, .png or .svg")
    parser.add_argument("--note", default="", help="a line to add under the picture")
    args = parser.parse_args()
    records = [json.loads(line) for line in args.results.read_text().splitlines()]
    if steps := [r for r in records if r["suite"] == "train" and r["row"] in BARS]:
        figure = draw_training(steps)
    elif lengths := [r for r in records if r["suite"] == "lengths"]:
        figure = draw_lengths(lengths)
    else:
        sys.exit(f"{args.results} has no row of the suite `lengths`, and none of train.py's {', '.join(BARS)}")
    if args.note:
        figure.supxlabel(f"{figure.get_supxlabel()}\n{args.note}".strip(), fontsize="small")
    figure.savefig(args.image)


if __name__ == "__main__":
    main()
