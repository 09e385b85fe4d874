"""UAI evidence, query and result files. Variables and states are positions, counted from 0."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from raybp.arrays import Floats
from raybp.files.paths import AnyPath
from raybp.files.reading import read_text
from raybp.formats.numeric import NumberFile
from raybp.formats.writing import numbers_text

# The numbers in each task's result for one variable, its probabilities aside. Any more follow a sample count.
_ONE_VARIABLE = {"MAR": 2, "PR": 1, "MAP": 2, "MPE": 2, "MMAP": 3}
_SOLUTION_START = re.compile(
    rf"^[ \t]*(?:-BEGIN-|({'|'.join(_ONE_VARIABLE)})\b)", re.MULTILINE | re.IGNORECASE
)


class UaiResult(NamedTuple):
    """A result file: PR fills `log_z` (a natural log), MAR `marginals`, and MAP or MMAP `assignment`."""

    task: str
    log_z: float | None = None
    marginals: list[Floats] | None = None
    assignment: dict[int, int] | None = None


def read_evidence(path: AnyPath, *, encoding: str | None = None) -> dict[int, int]:
    """Return {variable: state} from `n variable state ...`, with or without a leading sample count of 1."""
    file = NumberFile(path, read_text(path, encoding))
    if not file.remaining:
        raise file.error(0, "The file is empty. For no evidence, write 0.")
    samples = _sample_count(file.numbers.tolist())
    if samples > 1:
        raise file.error(0, f"The file holds {samples} samples of evidence. Give one a file.")
    file.skip(samples, "the number of samples")
    evidence = _read_pairs(file)
    file.expect_end("the variables that the count announces")
    return evidence


def _sample_count(numbers: list[float]) -> int:
    """Return how many samples follow a leading sample count, or 0 if the numbers are not laid out so."""
    if len(numbers) == 1 + 2 * numbers[0]:
        return 0
    position, samples = 1, 0
    while position < len(numbers) and numbers[position] >= 0 and numbers[position].is_integer():
        position += 1 + 2 * int(numbers[position])
        samples += 1
    return samples if position == len(numbers) and samples == numbers[0] else 0


def _read_pairs(file: NumberFile) -> dict[int, int]:
    count = file.count("the number of variables")
    first = file.position
    pairs = file.integers(2 * count, "the variables and their states").reshape(count, 2).tolist()
    states: dict[int, int] = {}
    for index, (variable, state) in enumerate(pairs):
        if states.setdefault(variable, state) != state:
            raise file.error(
                first + 2 * index, f"Variable {variable} is given both state {states[variable]} and {state}."
            )
    return states


def read_query(path: AnyPath, *, encoding: str | None = None) -> list[int]:
    """Return the variables of a marginal MAP query file, `n variable ...`."""
    file = NumberFile(path, read_text(path, encoding))
    variables = file.integers(file.count("the number of query variables"), "the query variables")
    file.expect_end("the variables that the count announces")
    distinct, counts = np.unique(variables, return_counts=True)
    if distinct.size < variables.size:
        repeated = distinct[counts.argmax()]
        raise file.error(
            1 + np.flatnonzero(variables == repeated)[1], f"Variable {repeated} is listed twice."
        )
    return variables.tolist()


def read_result(path: AnyPath, *, encoding: str | None = None) -> UaiResult:
    """Read a MAR, PR, MAP (or MPE) or MMAP file. Of several solutions, as anytime solvers write, the last."""
    file = NumberFile(path, _last_solution(read_text(path, encoding)), tuple(_ONE_VARIABLE))
    if file.remaining > 1 and file.numbers[0] == 1:
        length = _ONE_VARIABLE[file.keyword] + (file.numbers[1] if file.keyword == "MAR" else 0)
        if file.remaining > length:
            file.skip(1, "the number of samples")
    if file.keyword == "PR":
        result = UaiResult("PR", log_z=float(file.numbers[file.skip(1, "the value")]) * math.log(10))
    elif file.keyword == "MAR":
        count = file.count("the number of variables")
        result = UaiResult("MAR", marginals=[_read_marginal(file, variable) for variable in range(count)])
    elif file.keyword == "MMAP":
        result = UaiResult("MMAP", assignment=_read_pairs(file))
    else:
        states = file.integers(file.count("the number of variables"), "the states")
        result = UaiResult("MAP", assignment=dict(enumerate(states.tolist())))
    file.expect_end("the result")
    return result


def _last_solution(text: str) -> str:
    """Return the last solution after its task's name, on the lines where it stood."""
    marks = list(_SOLUTION_START.finditer(text))
    task = next((mark[1] for mark in reversed(marks) if mark[1]), None)
    if task is None:
        return text
    return f"{task} " + "\n" * text.count("\n", 0, marks[-1].end()) + text[marks[-1].end() :]


def _read_marginal(file: NumberFile, variable: int) -> Floats:
    cardinality = file.count(f"the number of states of variable {variable}")
    start = file.skip(cardinality, f"the marginal of variable {variable}")
    return file.numbers[start : start + cardinality]


def marginals_text(rows: Iterable[ArrayLike]) -> str:
    """Return a MAR file from each variable's probabilities."""
    lists = (np.asarray(row, np.float64).tolist() for row in rows)
    return _counted("MAR", [numbers_text([len(row), *row]) for row in lists])


def log_z_text(natural_log: float) -> str:
    """Return a PR file, which holds log10."""
    return f"PR\n{float(natural_log) / math.log(10)!r}\n"


def assignment_text(states: Iterable[int]) -> str:
    """Return a MAP file from every variable's state."""
    return _counted("MAP", [str(int(state)) for state in states])


def marginal_map_text(variables: Iterable[int], states: Iterable[int]) -> str:
    """Return an MMAP file from the query variables and their states."""
    return _counted("MMAP", [f"{int(v)} {int(s)}" for v, s in zip(variables, states, strict=True)])


def _counted(task: str, items: list[str]) -> str:
    return f"{task}\n{' '.join([str(len(items)), *items])}\n"
