"""Run raybp and its peers on the same work, check that the answers agree, and print the worst ratio first."""

import argparse
import importlib
import secrets
import sys
import traceback
from pathlib import Path

from common import Row, alone


def benchmarks() -> list[str]:
    """Return the modules here that have rows(seed). They are not imported: some would load a peer."""
    paths = sorted(Path(__file__).parent.glob("*.py"))
    return [path.stem for path in paths if "\ndef rows(" in path.read_text()]


def rows_of(name: str, seed: int) -> tuple[list[Row], bool]:
    """Return a benchmark's rows, and whether it ran to its end."""
    found: list[Row] = []
    try:
        for row in importlib.import_module(name).rows(seed):
            found.append(row._replace(work=f"{name}: {row.work}"))
    except (Exception, SystemExit):
        traceback.print_exc()
        return found, False
    return found, True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(benchmarks())} (default: all)")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: a fresh one")
    parser.add_argument("--match", default="", metavar="TEXT", help="print only the rows that have this text")
    options = parser.parse_args()
    for name in set(options.names).difference(benchmarks()):
        parser.error(f"There is no benchmark {name!r}. Choose from {', '.join(benchmarks())}.")
    found, failed = list[Row](), list[str]()
    for name in options.names or benchmarks():
        print(f"Running {name}.py --seed {options.seed}", file=sys.stderr, flush=True)
        own, finished = alone(rows_of, name, options.seed)  # One peer's threads must not slow the next.
        found += [row for row in own if options.match.casefold() in row.work.casefold()]
        failed += [] if finished else [f"{name}.py did not finish."]
    print(*sorted(found, key=lambda row: (row.agrees, row.ratio)), sep="\n")
    met = sum(row.agrees and row.ratio >= row.aim for row in found)
    print(f"Seed {options.seed}: {met} of {len(found)} rows meet their aim.")
    failed += [f"The answers differ in {row.work}." for row in found if not row.agrees]
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
