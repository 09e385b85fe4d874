"""What the studies here share: their arguments, and where their results go."""

import argparse
from pathlib import Path

from raybp.study import Study


def arguments(description: str | None, size: int, seeds: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("size", type=int, nargs="?", default=size, help=f"a grid's side (default: {size})")
    parser.add_argument("--seeds", type=int, default=seeds, help=f"runs of each setting (default: {seeds})")
    parser.add_argument("--output", "-o", type=Path, default=Path("out"), help="default: out")
    return parser.parse_args()


def publish(study: Study, folder: Path) -> None:
    print(f"{study.title}\n{study.run().summary()}\nReport: {study.save(folder)}\n", flush=True)
