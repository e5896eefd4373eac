"""Plot time and memory against S from the JSON lines of scan.py, beside mamba_ssm's points."""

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


def draw(records: list[Record]) -> Figure:
    figure = Figure(figsize=(12, 4), dpi=120, layout="constrained")
    for index, key in enumerate(PANELS, start=1):
        draw_panel(figure.add_subplot(1, len(PANELS), index), key, records)
    shape = "B = {B}, H = {H}, P = {P}, N = {N}, R = {R}, {dtype}".format(**records[0]["case"])
    figure.suptitle(f"{shape}, on {records[0]['card']}")
    peers = [r["peer"] for r in records if "peer" in r]
    if sources := {("recorded from " if peer["recorded"] else "") + peer["source"] for peer in peers}:
        figure.supxlabel(f"mamba_ssm: {'; '.join(sorted(sources))}", fontsize="small")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="JSON lines that include the suite `lengths`")
    parser.add_argument("image", type=Path, help="the file to write, .png or .svg")
    args = parser.parse_args()
    records = [r for r in map(json.loads, args.results.read_text().splitlines()) if r["suite"] == "lengths"]
    if not records:
        sys.exit(f"{args.results} has no row of the suite `lengths`")
    draw(records).savefig(args.image)


if __name__ == "__main__":
    main()
