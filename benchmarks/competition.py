"""The UAI 2014 competition's models under a time limit that includes loading: a row per model.

MAR is compared with the competition's answers, and MAP with toulbar2 (pip install pytoulbar2) at the same limit.
Marginal MAP is compared with the best score of any solver in the UAI 2022 competition, at 20 s.
"""

import argparse
import json
import math
import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from common import alone, data_folder, peak_gib, verdict

import raybp
from raybp.formats.uai_queries import read_evidence, read_query, read_result
from raybp.model.query import EMPTY_QUERY

SAVED_FORMAT_VERSION = 1
FLAWED = "linkage_15"  # Its reference Z is less than a part of the true sum: see docs/hard-models.md.


def ask(path: Path, task: str, options: argparse.Namespace) -> tuple[Any, dict[int, int], float]:
    """Return the result, the evidence and the seconds from loading on. A cluster is started beforehand."""
    warnings.simplefilter("ignore", raybp.ApproximationWarning)
    with raybp.Cluster(options.workers) if options.workers else nullcontext() as cluster:
        start = time.perf_counter()
        model, evidence = raybp.load(path), {} if path.suffix == ".gz" else read_evidence(f"{path}.evid")
        asked = np.array(read_query(path.with_suffix(".query"))) if path.suffix == ".gz" else None
        limit = max(options.limit - (time.perf_counter() - start), 0.01)
        with raybp.Engine(
            model,
            method=options.method,
            time_limit=limit,
            memory_limit=options.memory,
            seed=options.seed,
            cluster=cluster,
        ) as engine:
            result = getattr(engine, task)(asked, evidence=evidence)
            return result, evidence, time.perf_counter() - start


def hellinger(ours: np.ndarray, theirs: np.ndarray) -> float:
    return math.sqrt(((np.sqrt(ours) - np.sqrt(theirs)) ** 2).sum() / 2)


def marginals_row(path: Path, options: argparse.Namespace) -> dict[str, Any]:
    post, evidence, seconds = ask(path, "marginals", options)
    truth = [(v, row) for v, row in enumerate(read_result(f"{path}.MAR").marginals) if v not in evidence]
    distance = sum(hellinger(post.probabilities(v), row) for v, row in truth)
    trivial = sum(hellinger(np.full(row.size, 1 / row.size), row) for _, row in truth)
    given = Path(f"{path}.PR").read_text().split()[-1]
    last_digit = 10.0 ** -len(given.partition(".")[2])
    error = max(float(np.abs(post.probabilities(v) - row).max()) for v, row in truth)
    z_error = abs(post.log_z / math.log(10) - float(given))
    return {
        "method": post.stats.schedule if post.stats.schedule == "sampled-slices" else post.stats.method,
        "exact": post.exact and error <= 1e-5 and z_error <= 0.51 * last_digit,
        "disputed": post.exact and z_error > 0.51 * last_digit,
        "score": max(0.0, 100 * (1 - distance / trivial)),
        "text": f"error {error:7.1e}  log10 Z off by {z_error:7.1e}  {seconds:5.1f} s  {peak_gib():4.1f} GiB",
        "seconds": seconds,
    }


def map_row(path: Path, options: argparse.Namespace) -> dict[str, Any]:
    best, _, seconds = ask(path, "most_probable", options)
    return {"score": best.log_score, "gap": best.gap, "optimal": best.optimal, "seconds": seconds}


def marginal_map_row(path: Path, options: argparse.Namespace) -> dict[str, Any]:
    """The assignment is scored again, by a query of its own on the model as it was read."""
    best, _, seconds = ask(path, "most_probable", options)
    check = raybp.Engine(raybp.load(path), method="elimination").log_z(evidence=dict(best.assignment))
    is_sound = best.log_score_exact and math.isclose(best.log_score, check.value, rel_tol=1e-9)
    return {
        "score": check.value / math.log(10),
        "sound": is_sound,
        "optimal": best.optimal,
        "seconds": seconds,
    }


def toulbar2_score(path: Path, limit: float) -> float:
    """Run toulbar2 with its defaults, and score its assignment on the model as ours is scored."""
    import pytoulbar2

    start, evidence = time.perf_counter(), read_evidence(f"{path}.evid")
    network = pytoulbar2.CFN(resolution=7)
    network.Read(str(path))  # It reads the evidence file beside the model.
    found = network.Solve(timeLimit=max(1, round(limit - (time.perf_counter() - start))))
    if not found or any(found[0][variable] != state for variable, state in evidence.items()):
        return -math.inf
    return EMPTY_QUERY.log_score(raybp.load(path).freeze(), np.array(found[0]))


def saved_toulbar2_score(path: Path, options: argparse.Namespace) -> float:
    file, key = options.toulbar2_rows, f"{path.stem} at {options.limit:g} s"
    saved = (
        json.loads(file.read_text()) if file and file.exists() else {"format_version": SAVED_FORMAT_VERSION}
    )
    if key not in saved:
        saved[key] = alone(toulbar2_score, path, options.limit)
        if file:
            file.with_suffix(".part").write_text(json.dumps(saved, indent=1))
            file.with_suffix(".part").replace(file)
    return saved[key]


def models(task: str, options: argparse.Namespace) -> list[Path]:
    paths = (
        sorted((data_folder() / "uai2014" / task).glob("*.uai.gz" if task == "MMAP" else "*.uai"))
        if options.task in (task, None)
        else []
    )
    return [path for path in paths if not options.names or any(name in path.stem for name in options.names)]


def run_marginals(options: argparse.Namespace) -> list[float]:
    rows = {}
    for path in models("MAR", options):
        row = rows[path.stem] = alone(marginals_row, path, options)
        exact = "exact" if row["exact"] else "DIFFERS" if row["disputed"] else "not exact"
        print(
            f"MAR {path.stem:19} {row['method']:14} {exact:9}  score {row['score']:6.2f}  {row['text']}",
            flush=True,
        )
    linkage = [row for name, row in rows.items() if name.startswith("linkage")]
    others = [row["exact"] for name, row in rows.items() if not name.startswith("linkage")]
    if others:
        print(f"Exact outside linkage: {sum(others)} of {len(others)} (target: all)  {verdict(all(others))}")
    if linkage:
        mean, exact = np.mean([row["score"] for row in linkage]), sum(row["exact"] for row in linkage)
        print(
            f"Linkage: {exact} of {len(linkage)} exact, mean score {mean:.2f} (target: 95)  {verdict(mean >= 95)}"
        )
    if disputed := [name for name, row in rows.items() if row["disputed"]]:
        print(f"An answer claimed exact differs from the reference on: {', '.join(disputed)}")
    if sound := [row["score"] for name, row in rows.items() if name.startswith("linkage") and name != FLAWED]:
        print(f"Linkage without {FLAWED}, whose reference is not exact: mean score {np.mean(sound):.2f}")
    return [row["seconds"] for row in rows.values()]


def run_map(options: argparse.Namespace) -> list[float]:
    seconds, matches = [], []
    for path in models("MAP", options):
        row, theirs = alone(map_row, path, options), saved_toulbar2_score(path, options)
        seconds.append(row["seconds"])
        matches.append(row["score"] >= theirs - 1e-6)
        outcome = "better" if row["score"] > theirs + 1e-6 else "equal" if matches[-1] else "WORSE"
        gap = "optimal" if row["optimal"] else "no bound" if row["gap"] is None else f"gap {row['gap']:.3g}"
        print(
            f"MAP {path.stem:19} {row['score']:14.6f}  {gap:12}  {row['seconds']:5.1f} s  "
            f"toulbar2 {theirs:14.6f}  {outcome}",
            flush=True,
        )
    if matches:
        met = verdict(sum(matches) >= 0.8 * len(matches))
        print(f"As good as toulbar2: {sum(matches)} of {len(matches)} (target: 16 of 20)  {met}")
    return seconds


def run_marginal_map(options: argparse.Namespace) -> list[float]:
    seconds, level = [], []
    for path in models("MMAP", options):
        name, row = path.name.removesuffix(".uai.gz"), alone(marginal_map_row, path, options)
        published = json.loads(path.with_name("best.json").read_text())[name]
        seconds.append(row["seconds"])
        level.append(row["sound"] and round(row["score"], 1) >= published["log10_at_20_seconds"])
        claim = "optimal" if row["optimal"] else "scored exactly" if row["sound"] else "NOT EXACT"
        print(
            f"MMAP {name:18} log10 {row['score']:9.3f}  {claim:14}  {row['seconds']:5.1f} s  published "
            f"{published['log10_at_20_seconds']} at 20 s, {published['log10_within_an_hour']} in an hour  "
            f"{verdict(level[-1])}",
            flush=True,
        )
    if level:
        print(
            f"Level with the published score: {sum(level)} of {len(level)} (target: all)  {verdict(all(level))}"
        )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the models with one of these in their name")
    parser.add_argument("--task", choices=["MAR", "MAP", "MMAP"], help="default: all")
    parser.add_argument("--limit", type=float, default=20.0, help="seconds a model (default: 20)")
    parser.add_argument(
        "--memory", default="4GiB", help="per worker (default: 4GiB, half of an 8 GiB machine)"
    )
    parser.add_argument("--workers", type=int, help="run on this many Ray actors (default: in one process)")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--toulbar2-rows", type=Path, help="a JSON file to save toulbar2's scores in, and reuse"
    )
    options = parser.parse_args()
    seconds = run_marginals(options) + run_map(options) + run_marginal_map(options)
    if not seconds:
        parser.error("no model has such a name")
    most = 1.1 * options.limit
    print(f"Longest run: {max(seconds):.1f} s (target: {most:.3g} s)  {verdict(max(seconds) <= most)}")


if __name__ == "__main__":
    main()
