"""Records as text, with the tables in Markdown."""

from collections.abc import Callable

from . import recorded
from .runner import Record

DIRECTIONS = ("forward", "both")
FIGURES = ("forward_ms", "both_ms", "peak_mib")
CLIFF = 1.5  # times the headline's cost for a unit of work
KERNELS_SHOWN, KERNEL_NAME_WIDTH = 16, 100


def render(suite: str, records: list[Record]) -> str:
    layouts: dict[str, Callable[[list[Record]], list[str]]] = {
        "host": _host,
        "baselines": _baselines,
        "sizes": _sizes,
        "lengths": _lengths,
        "neighbours": _neighbours,
    }
    lines = ["", f"## {suite}", "", *layouts[suite](records)]
    for record in records:
        lines += _kernels(record)
        lines += [f"FAILED {record['name']}, {label}: {why[:200]}" for label, why in record.get("errors", {}).items()]
    return "\n".join(lines)


def kernel_lines(times: dict[str, float]) -> list[str]:
    return [f"{ms:10.4f}  {name.removeprefix('void ')[:KERNEL_NAME_WIDTH]}" for name, ms in times.items()]


def print_kernels_under_row(times: dict[str, float]) -> None:
    for name, ms in times.items():
        print(f"    {ms * 1e3:7.1f} µs  {name[:110]}")


def _host(records: list[Record]) -> list[str]:
    (r,) = records
    if "errors" in r:
        return []
    return [
        f"An eager forward under no_grad costs the host {r['forward_us']:.1f} us, "
        f"or {r['forward_us'] / r['operator_us']:.1f} times torch.add's {r['operator_us']:.1f} us.",
        f"Importing kernels and get_kernel take {r['get_kernel_s']:.2f} s, the first call {r['first_call_s']:.2f} s.",
    ]


def _baselines(records: list[Record]) -> list[str]:
    rows = []
    for r in records:
        peer = r.get("peer", {})
        rows.append(
            {"row": r["name"], "B, S, H": "{B}, {S}, {H}".format(**r["case"])}
            | _measured(r)
            | {"peer": _triple(peer) + ("*" if peer.get("recorded") else "")}
            | {"speed-up": " / ".join(_ratio(peer.get(f"{d}_ms"), r.get(f"{d}_ms")) for d in DIRECTIONS)}
        )
    notes = ["", "Peer: forward ms / both ms / MiB."]
    if any(r.get("peer", {}).get("recorded") for r in records):
        notes.append(f"* Recorded, not measured in this run: {recorded.PEER_SOURCE}.")
    if records[0]["card"] != recorded.CARD:
        notes.append(f"Recorded figures are for an {recorded.CARD}, and do not compare with this run's.")
    return _table(rows) + notes


def _sizes(records: list[Record]) -> list[str]:
    return _table([{"row": r["name"]} | _measured(r) for r in records])


def _lengths(records: list[Record]) -> list[str]:
    return _table([{"row": r["name"], "S": str(r["case"]["S"])} | _measured(r) for r in records])


def _neighbours(records: list[Record]) -> list[str]:
    def cost(record: Record, direction: str) -> float | None:
        ms = record.get(f"{direction}_ms")
        return None if ms is None else ms * 1e12 / record["work"]

    headline = next(r for r in records if r["name"] == "headline")
    rows = []
    for r in records:
        row = {"row": r["name"]} | _measured(r)
        for direction in DIRECTIONS:
            ours, base = cost(r, direction), cost(headline, direction)
            cliff = " !" if ours and base and ours > CLIFF * base else ""
            row[f"{direction} fs/unit"] = f"{_number(ours, 1)} ({_ratio(ours, base)}){cliff}"
        rows.append(row)
    return [*_table(rows), "", f"A call has B*S*H*R*P*N units. In brackets: over the headline's; ! is over {CLIFF}x."]


def _kernels(record: Record) -> list[str]:
    lines = []
    for direction in DIRECTIONS:
        if (times := record.get(f"{direction}_kernels_ms")) is not None:
            lines += ["", f"{record['name']}, {direction}: {sum(times.values()):.4f} ms in {len(times)} kernels"]
            lines += kernel_lines(times)[:KERNELS_SHOWN]
    return lines


def _measured(r: Record) -> dict[str, str]:
    times = {
        f"{d} ms (eager)": f"{_number(r.get(f'{d}_ms'), 3)} ({_number(r.get(f'{d}_eager_ms'), 3)})" for d in DIRECTIONS
    }
    return times | {"MiB": _number(r.get("peak_mib"), 0)}


def _triple(figures: Record) -> str:
    return " / ".join(_number(figures.get(key), 2 if key.endswith("_ms") else 0) for key in FIGURES)


def _number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _ratio(value: float | None, base: float | None) -> str:
    return f"{value / base:.2f}x" if value and base else "-"


def _table(rows: list[dict[str, str]]) -> list[str]:
    widths = {title: max(len(title), *(len(row[title]) for row in rows)) for title in rows[0]}
    header = [{title: title for title in widths}, {title: "-" * width for title, width in widths.items()}]
    return ["| " + " | ".join(row[title].ljust(widths[title]) for title in widths) + " |" for row in header + rows]
