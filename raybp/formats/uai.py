"""UAI models: cardinalities, scopes, then tables with the last variable fastest. Nothing has a name."""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from raybp.arrays import Longs, spans
from raybp.errors import ModelError
from raybp.files.paths import AnyPath
from raybp.files.reading import read_text
from raybp.formats.numeric import NumberFile
from raybp.formats.ragged import Batch, RaggedScopes
from raybp.formats.table_order import PYAGRUM_REFUSAL, depends_on_parent_order
from raybp.formats.writing import PRINTED_ROUNDING, numbers_text, scope_lists, table_texts
from raybp.model import BayesianNetwork, FrozenModel, MarkovNetwork, Model
from raybp.model.base import MAX_ARITY, MAX_STATES, MAX_VARIABLES, AnyModel
from raybp.model.bayesian import ROUNDING
from raybp.model.names import Names

_PYAGRUM_SCOPE = r"(?m)^[0-9][0-9 ]*[0-9] {3}# (.*)"
_PYAGRUM_FIRST_TABLE = r"\n\n\n[0-9]+\n  [0-9]"
_COARSE_ROUNDING = 0.11  # How far a row may miss 1 when it is printed with one decimal.


def read(path: AnyPath, encoding: str | None) -> BayesianNetwork | MarkovNetwork:
    content = read_text(path, encoding)
    file = NumberFile(path, content, ("MARKOV", "BAYES"))
    scopes = _read_scopes(file)
    offsets = _find_tables(scopes)
    batches = list(scopes.batches(file.numbers, offsets, last_fastest=True))
    if "#" in content:
        _refuse_pyagrum(file, content, batches)
    if file.keyword == "MARKOV":
        return _model(MarkovNetwork, scopes, batches)
    model = _belief_network(scopes, batches)
    if _has_pgmpy_order(file, model.freeze()):
        return _belief_network(scopes, list(scopes.batches(file.numbers, offsets, last_fastest=False)))
    return model


def _model(kind: type[AnyModel], scopes: RaggedScopes, batches: list[Batch]) -> AnyModel:
    names = Names()
    names.count = scopes.cardinalities.size
    model = kind.from_groups("", names, scopes.cardinalities, (), {})
    for batch in batches:
        model.add_checked(*batch)
    return model


def _belief_network(scopes: RaggedScopes, batches: list[Batch]) -> BayesianNetwork | MarkovNetwork:
    """Without one table per variable and no cycle, the product of the tables is still a model."""
    if scopes.arities.all() and np.array_equal(
        np.sort(scopes.variables[scopes.starts[1:] - 1]), scopes.labels
    ):
        with suppress(ModelError):
            network = _model(BayesianNetwork, scopes, batches)
            network.untie()
            network.freeze()  # This refuses a cycle.
            return network
    return _model(MarkovNetwork, scopes, batches)


def _refuse_pyagrum(file: NumberFile, content: str, batches: list[Batch]) -> None:
    """Refuse a file with pyAgrum's comments, unless every order of its tables gives the same model."""
    tables = (table for _, stack in batches for table in stack)
    if file.keyword == "BAYES":
        names = re.findall(_PYAGRUM_SCOPE, content)
        marked = len(names) == sum(len(scopes) for scopes, _ in batches) and (
            all(map(str.isidentifier, names)) or re.search(_PYAGRUM_FIRST_TABLE, content)
        )
        in_doubt = marked and any(map(depends_on_parent_order, tables))
    else:
        # Its scopes are listed in an order that has nothing to do with its tables.
        in_doubt = "# nbr Nodes" in content and any(
            table.ndim > 2 or not np.array_equal(table.ravel(), table.ravel("F")) for table in tables
        )
    if in_doubt:
        raise file.error(0, PYAGRUM_REFUSAL.format(mark="the # comments"))


def _has_pgmpy_order(file: NumberFile, model: FrozenModel) -> bool:
    """Whether the rows are distributions only with the first variable fastest, as pgmpy writes them.

    Folding evidence in only ever lowers a row's sum, so the sign is a row that sums to more than 1.
    """
    if model.normalised is not None and model.normalised.all():
        return False
    stacks = [group.values for group in model.groups if group.arity]
    with np.errstate(over="ignore"):
        excess = max((tables.sum(axis=-1).max() - 1 for tables in stacks), default=0)
        if excess <= PRINTED_ROUNDING:
            return False
        rows = (tables.reshape(len(tables), tables.shape[-1], -1).sum(axis=1) for tables in stacks)
        miss = max(np.abs(totals - 1).max() for totals in rows)
    if miss > _COARSE_ROUNDING or excess <= 2 * miss:
        return False
    if miss > ROUNDING:
        raise file.error(
            0,
            f"A row sums to {1 + excess:.6g}, while in pgmpy's order, with the child slowest, all are within "
            f"{miss:.2g} of 1. If pgmpy wrote the file, write it again without rounding. If the tables are "
            "meant as they are, change BAYES to MARKOV.",
        )
    return True


def _read_scopes(file: NumberFile) -> RaggedScopes:
    variable_count = file.count("the number of variables", MAX_VARIABLES)
    cardinalities = file.integers(variable_count, "the variables' numbers of states", 1, MAX_STATES)
    factor_count = file.count("the number of factors")
    if factor_count > file.remaining:
        raise file.error(
            file.position - 1, f"The file declares {factor_count:,} factors, but is too short to hold them."
        )
    places = file.counted_lists(factor_count, "a scope", MAX_ARITY)
    arities = file.numbers[places].astype(np.int64)
    variables = file.integers_at(spans(places + 1, arities), "a variable of a scope", 0, variable_count - 1)
    scopes = RaggedScopes(file, places, arities, variables, np.arange(variable_count), cardinalities)
    scopes.check()
    return scopes


def _find_tables(scopes: RaggedScopes) -> Longs:
    """Check the tables, and return the index of each one's first entry."""
    file, sizes = scopes.file, scopes.sizes
    lengths = np.minimum(sizes, file.numbers.size).astype(np.int64) + 1
    ends = file.position + np.cumsum(lengths)
    heads = ends - lengths
    declared = file.numbers[np.minimum(heads, file.numbers.size - 1)]
    faulty = (declared != sizes) | (ends > file.numbers.size)
    if faulty.any():
        factor = faulty.argmax()
        what = f"The table of {scopes.describe(factor)} needs {sizes[factor]:,.15g} entries"
        if heads[factor] < file.numbers.size and declared[factor] != sizes[factor]:
            raise file.error(heads[factor], f"{what}, but declares {declared[factor]:,.15g}.")
        raise file.error(ends[factor], f"{what}, but the file ends before that.")
    first = file.skip(int(lengths.sum()), "the tables")
    file.expect_end("the last table")
    scopes.check_weights(
        file.numbers[first:], lambda at: (int(np.searchsorted(ends, first + at, "right")), first + at)
    )
    return heads + 1


def text(model: Model) -> Iterator[str]:
    frozen = model.freeze()
    tables = table_texts(frozen, lambda table: f"\n{table.size}\n{numbers_text(table.ravel().tolist())}\n")
    yield "BAYES\n" if isinstance(model, BayesianNetwork) else "MARKOV\n"
    yield f"{frozen.variable_count}\n{numbers_text(frozen.cardinalities.tolist())}\n{frozen.factor_count}\n"
    for scope in scope_lists(frozen):
        yield numbers_text([len(scope), *scope]) + "\n"
    yield from tables
