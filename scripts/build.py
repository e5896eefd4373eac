"""Build the variants that build.toml describes into build/, without Nix."""

import argparse
import sys
from pathlib import Path

from recipe.errors import BuildError
from recipe.plan import build
from recipe.project import Project
from recipe.steps import Workers
from recipe.toolchain import cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[1], help="the folder with build.toml")
    parser.add_argument(
        "--archs",
        help="a list such as '8.0 9.0a 12.0+PTX' ('8.0-PTX' is PTX alone), 'all' or 'none'; "
        "by default the local GPUs', or all of build.toml's if there is no GPU",
    )
    parser.add_argument("--jobs", type=int, default=cores(), help="compilers to run at once (default: one a core)")
    parser.add_argument("--runnable", action="store_true", help="without a GPU or --archs, compile nothing")
    parser.add_argument("--quiet", action="store_true", help="leave the compilers' remarks in their logs")
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error(f"--jobs is {args.jobs}, but must be at least 1")
    try:
        build(Project.read(args.root.resolve()), args.archs, Workers(args.jobs, args.quiet), args.runnable)
    except BuildError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
