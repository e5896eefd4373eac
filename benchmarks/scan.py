"""Time the scan that is in build/, print tables and write JSON lines. Exits with 1 if a row failed to run."""

import argparse
import importlib.util
import json
import sys
from contextlib import closing
from pathlib import Path

from harness import tables
from harness.cases import HOST_CASE, SUITES, Case
from harness.runner import Runner
from harness.worker import TaskFailed

# The host's suite is first, because it times the process's first call.
ROWS = {"host": {"host": HOST_CASE}} | SUITES
DEFAULT_OUT = Path(__file__).resolve().parents[1] / "build/benchmarks/scan.jsonl"


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {suite}: {' '.join(rows)}" for suite, rows in ROWS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"suites and rows:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = list(dict.fromkeys(name for rows in ROWS.values() for name in rows))
    parser.add_argument("--suites", nargs="+", choices=list(ROWS), default=[], metavar="SUITE", help="whole suites")
    parser.add_argument("--rows", nargs="+", choices=names, default=[], metavar="ROW", help="single rows")
    parser.add_argument("--only", choices=tables.DIRECTIONS, help="time this alone")
    parser.add_argument("--kernels", action="store_true", help="also print each GPU kernel's time")
    parser.add_argument("--backend", choices=["cuda", "portable"], help="default: cuda on a GPU")
    parser.add_argument("--no-peer", action="store_true", help="do not time mamba_ssm even if it is installed")
    parser.add_argument("--tiny", action="store_true", help="shrink every shape, to try the benchmark without a GPU")
    parser.add_argument("--timeout", type=float, default=60, help="seconds until a measurement counts as hung")
    parser.add_argument("--out", type=Path, default=DEFAULT_OUT, help="default: build/benchmarks/scan.jsonl")
    return parser.parse_args()


def select(suites: list[str], names: list[str]) -> dict[str, dict[str, Case]]:
    """The named suites and rows, or everything if none is named."""
    if not suites and not names:
        return ROWS
    selected = {}
    for suite, rows in ROWS.items():
        wanted = set(rows) if suite in suites else set(rows) & set(names)
        if suite == "neighbours":  # the headline is their yardstick, and on its own no neighbour
            wanted = wanted | {"headline"} if wanted - {"headline"} else set()
        if wanted:
            selected[suite] = {name: case for name, case in rows.items() if name in wanted}
    return selected


def run(runner: Runner, args: argparse.Namespace) -> bool:
    """Whether every row ran."""
    setting = runner.setting
    print("{card}, torch {torch}, {variant} ({build}), backend {backend}".format(**setting))
    print(f"Times are medians of {'CUDA-graph replays with a cold L2' if setting['on_gpu'] else 'eager calls'}.")
    time_peer = setting["on_gpu"] and not args.no_peer and importlib.util.find_spec("mamba_ssm") is not None
    complete = True
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("w") as out:
        for suite, rows in select(args.suites, args.rows).items():
            records = []
            for name, case in rows.items():
                fields = (
                    runner.host() if suite == "host" else runner.scan(case.tiny() if args.tiny else case, time_peer)
                )
                records.append({"suite": suite, "name": name} | fields | setting)
                print(json.dumps(records[-1]), file=out, flush=True)
                complete &= "errors" not in fields
            print(tables.render(suite, records), flush=True)
    print(f"\nWrote {args.out}")
    return complete


def main() -> None:
    args = parse_arguments()
    directions = [args.only] if args.only else list(tables.DIRECTIONS)
    with closing(Runner(directions, args.backend, args.kernels, args.timeout)) as runner:
        try:
            runner.start()
        except TaskFailed as failure:
            sys.exit(f"{failure}\nThe package did not load. Has `make build` run?")
        if not runner.setting["on_gpu"] and not args.tiny:
            sys.exit("These shapes need a CUDA GPU. --tiny tries the benchmark without one.")
        if not run(runner, args):
            sys.exit("Some rows failed.")


if __name__ == "__main__":
    main()
