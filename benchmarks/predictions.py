"""Best assignments, joints and filled blanks for a table of cases, beside marginals for the same table."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from common import Row, data_folder, print_rows, race

import raybp

ROWS, BLANK_SHARE, AIM = 20_000, 0.25, 0.67


def rows(seed: int) -> Iterator[Row]:
    random = np.random.default_rng(seed)
    for name in ("alarm", "insurance", "win95pts"):
        engine = raybp.Engine(raybp.load(data_folder() / "bnlearn" / f"{name}.bif.gz"))
        whole = engine.sample(ROWS, seed=seed).to_pandas()
        cases, asked = (
            whole.mask(random.random(whole.shape) < BLANK_SHARE),
            random.permutation(whole.columns)[:3].tolist(),
        )
        hidden, best = cases.drop(columns=asked), engine.batch_most_probable
        work = {
            "MAP": (partial(best, cases), partial(engine.batch_marginals, cases)),
            "filled blanks": (partial(best, cases, fill=True), partial(engine.batch_marginals, cases)),
            "marginal MAP of 3": (
                partial(best, hidden, asked),
                partial(engine.batch_marginals, hidden, asked),
            ),
            "joint of 3": (
                partial(engine.batch_joint, hidden, asked),
                partial(engine.batch_marginals, hidden, asked),
            ),
        }
        for task, sides in work.items():
            (ours, found), (theirs, marginals) = race(*sides, seconds=1.0)
            agrees = (
                found.exact and found.answered.all() and (found.log_totals <= marginals.log_z + 1e-9).all()
            )
            yield Row(f"{task}: {ROWS:,} cases of {name}", "marginals", ours, theirs, AIM, agrees)


if __name__ == "__main__":
    print_rows(rows, __doc__)
