"""Conversion from and to the models of pgmpy and pyAgrum, which are imported on first use.

Tables are matched by the names of variables and states, never by their order in the other library.
"""

import importlib
import math
from collections.abc import Hashable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from raybp.arrays import Floats
from raybp.errors import InputError, ModelError, TooLargeError
from raybp.model import BayesianNetwork, FactorGraph, MarkovNetwork, Model, Name
from raybp.model.kind import MAX_EXPANDED_ENTRIES
from raybp.model.tables import LogTable, checked_model, log_product, log_tables_of

__all__ = ["from_pgmpy", "from_pyagrum", "to_pgmpy", "to_pyagrum"]

_LARGEST_LOG = 708.0  # exp() of more overflows, and of less than its negative loses digits.


def from_pgmpy(source: Any) -> Model:
    """Return the model of a pgmpy DiscreteBayesianNetwork, DiscreteMarkovNetwork or FactorGraph.

    Names that are not text become text. A tuple or an interval still finds its variable or state.
    """
    kinds = _library("pgmpy.models")
    name = str(getattr(source, "name", ""))
    if isinstance(source, kinds.DiscreteBayesianNetwork):
        return _from_pgmpy_network(source, BayesianNetwork(name))
    if not isinstance(source, kinds.DiscreteMarkovNetwork | kinds.FactorGraph):
        raise InputError(
            "Expected a pgmpy DiscreteBayesianNetwork, DiscreteMarkovNetwork or FactorGraph, "
            f"not {type(source).__name__}."
        )
    model = FactorGraph(name) if isinstance(source, kinds.FactorGraph) else MarkovNetwork(name)
    factor_kind = _library("pgmpy.factors.discrete").DiscreteFactor
    states = {v: factor.state_names[v] for factor in reversed(source.factors) for v in factor.variables}
    ids = _add_variables(model, [node for node in source if not isinstance(node, factor_kind)], states)
    for factor in source.factors:
        model.add_factors(_scope(factor.variables, ids), _in_state_order(factor, states))
    return model


def to_pgmpy(model: Model) -> Any:
    """Return a pgmpy DiscreteBayesianNetwork, DiscreteMarkovNetwork or FactorGraph."""
    kinds, factors = _library("pgmpy.models"), _library("pgmpy.factors.discrete")

    def states(scope: Sequence[Name]) -> dict[Name, list[Name]]:
        return {variable: model.states(variable) for variable in scope}

    if isinstance(checked_model(model), BayesianNetwork):
        target = kinds.DiscreteBayesianNetwork()
        target.add_nodes_from(model.variables)
        for (*parents, child), table in _conditional_tables(model):
            *sizes, count = table.shape
            target.add_edges_from([(parent, child) for parent in parents])
            columns = table.reshape(-1, count).T.copy()
            target.add_cpds(
                factors.TabularCPD(child, count, columns, parents, sizes, states([child, *parents]))
            )
    else:
        target = kinds.FactorGraph() if isinstance(model, FactorGraph) else kinds.DiscreteMarkovNetwork()
        target.add_nodes_from(model.variables)
        for scope, table in _distinct_factors(model):
            factor = factors.DiscreteFactor(scope, table.shape, table.flatten(), states(scope))
            if isinstance(model, FactorGraph):
                target.add_edges_from([(variable, factor) for variable in scope])
            else:
                target.add_edges_from([(a, b) for index, a in enumerate(scope) for b in scope[:index]])
            target.add_factors(factor)
    target.name = model.name
    return target


def from_pyagrum(source: Any) -> Model:
    """Return the model of a pyAgrum BayesNet or MarkovRandomField. States are named by their labels."""
    gum = _library("pyagrum")
    if not isinstance(source, gum.BayesNet | gum.MarkovRandomField):
        raise InputError(f"Expected a pyAgrum BayesNet or MarkovRandomField, not {type(source).__name__}.")
    name = source.propertyWithDefault("name", "")
    model = BayesianNetwork(name) if isinstance(source, gum.BayesNet) else MarkovNetwork(name)
    nodes = sorted(source.nodes())
    for variable in map(source.variable, nodes):
        model.add_variable(variable.name(), variable.labels())
    if isinstance(model, BayesianNetwork):
        for tensor in map(source.cpt, nodes):
            *parents, child = _axes(tensor)
            model.add_table(child, _values(tensor), parents)
    else:
        for scope in sorted(map(sorted, source.factors())):
            tensor = source.factor(set(scope))
            model.add_factor(_axes(tensor), _values(tensor))
    return model


def to_pyagrum(model: Model) -> Any:
    """Return a pyAgrum BayesNet, or a MarkovRandomField for either undirected kind. Names become text."""
    gum = _library("pyagrum")
    directed = isinstance(checked_model(model), BayesianNetwork)
    target = gum.BayesNet(model.name) if directed else gum.MarkovRandomField(model.name)
    for name in model.variables:
        target.add(gum.LabelizedVariable(str(name), "", [str(state) for state in model.states(name)]))
    for scope, table in _conditional_tables(model) if directed else _distinct_factors(model):
        names = [str(name) for name in scope]
        if directed:
            for parent in reversed(names[:-1]):
                target.addArc(parent, names[-1])
        tensor = target.cpt(names[-1]) if directed else target.addFactor(names[::-1])
        tensor.fillWith(table.transpose([names.index(name) for name in _axes(tensor)]).ravel().tolist())
    return target


def _library(module: str) -> ModuleType:
    extra = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {extra}, which could not be imported ({error}). "
            f"Install it with: pip install 'raybp[{extra}]'"
        ) from error


class MissingExtraError(InputError, ImportError):
    """An optional library is not installed. The message names the extra that brings it."""


def _from_pgmpy_network(source: Any, model: BayesianNetwork) -> BayesianNetwork:
    tables = {cpd.variable: cpd for cpd in source.get_cpds()}
    states = {variable: cpd.state_names[variable] for variable, cpd in tables.items()}
    ids = _add_variables(model, list(source), states)
    for child in source:
        parents, drawn = tables[child].variables[1:], list(source.predecessors(child))
        if set(parents) != set(drawn):
            raise ModelError(f"The CPD of {child!r} has the parents {parents}, but the graph has {drawn}.")
        table = np.moveaxis(_in_state_order(tables[child], states), 0, -1)
        model.add_tables(_scope([*parents, child], ids), table)
    model.freeze()
    return model


def _add_variables(model: Model, nodes: list[Hashable], states: dict[Hashable, list]) -> dict[Hashable, int]:
    ids = {}
    for node in nodes:
        if node not in states:
            raise ModelError(f"Variable {node!r} has no table, so its states are unknown.")
        name: Any = node if type(node) is int or isinstance(node, tuple) else str(node)
        ids[node] = model.add_variable(name, states[node])
    return ids


def _scope(variables: list[Hashable], ids: dict[Hashable, int]) -> list[list[int]]:
    for variable in variables:
        if variable not in ids:
            raise ModelError(f"A table has the variable {variable!r}, which is not in the graph.")
    return [[ids[variable] for variable in variables]]


def _in_state_order(factor: Any, states: dict[Hashable, list]) -> Floats:
    """Return a pgmpy factor's values. Each factor may list a variable's states in an order of its own."""
    table = np.asarray(factor.values)
    for axis, variable in enumerate(factor.variables):
        own = {state: index for index, state in enumerate(factor.state_names[variable])}
        if own.keys() != set(states[variable]) or len(own) != table.shape[axis]:
            raise ModelError(
                f"Variable {variable!r} has the states {states[variable]}, but the table on "
                f"{factor.variables} has {table.shape[axis]}, called {list(own)}."
            )
        table = table.take([own[state] for state in states[variable]], axis=axis)
    return table


def _axes(tensor: Any) -> list[str]:
    """Return a pyAgrum tensor's variables, slowest first. It lists them fastest first."""
    return [variable.name() for variable in reversed(tensor.variablesSequence())]


def _values(tensor: Any) -> Floats:
    """Return a pyAgrum tensor's entries, with the axes of `_axes`.

    Gates and noisy nodes compute their entries on demand, and their own `toarray` returns uninitialised
    memory. Filling a plain tensor from them makes pyAgrum compute each one.
    """
    variables = tensor.variablesSequence()
    shape = [variable.domainSize() for variable in reversed(variables)]
    if tensor.memoryFootprint() < math.prod(shape) > MAX_EXPANDED_ENTRIES:
        raise TooLargeError(
            f"Node {variables[0].name()!r} would expand to {math.prod(shape):,} entries, past the limit of "
            f"{MAX_EXPANDED_ENTRIES:,}. Build it with a kind, such as raybp.kinds.Or or NoisyOr."
        )
    plain = _library("pyagrum").Tensor()
    for variable in variables:
        plain.add(variable)
    return np.reshape(plain.fillWith(tensor).toarray(), shape)


def _conditional_tables(model: Model) -> Iterator[tuple[Sequence[Name], Floats]]:
    normalised = model.freeze().normalised
    if normalised is not None and not normalised.all():
        raise ModelError(
            f"The rows of the table of {model.variables[int(normalised.argmin())]!r} do not sum to 1, as "
            "other libraries assume. Convert the model with raybp.structure.to_markov_network first."
        )
    return ((factor.scope, factor.table) for factor in model.factors())


def _distinct_factors(model: Model) -> Iterator[tuple[Sequence[Name], Floats]]:
    """Yield the model's product as factors that both libraries can hold, keeping Z.

    Factors on the same variables are multiplied, constants go into the first variable's factor, and a
    variable without a factor gets one of ones.
    """
    names = model.variables
    alike: dict[frozenset[int], list[LogTable]] = {}
    for table in log_tables_of(model):
        if not names:
            raise ModelError("Other libraries cannot hold a constant factor in a model without variables.")
        alike.setdefault(frozenset(table[0] or [0]), []).append(table)
    for variable in sorted(set(range(len(names))).difference(*alike)):
        alike[frozenset([variable])] = []
    for variables, tables in alike.items():
        ids = next((scope for scope, _ in tables if scope), tuple(variables))
        scope = [names[variable] for variable in ids]
        log_table = log_product(tables, ids, model.cardinalities)
        largest = np.abs(log_table[log_table > -np.inf]).max(initial=0)
        if largest > _LARGEST_LOG:
            raise ModelError(
                f"The factor on {scope} has a log-weight of size {largest:g}. Other libraries store plain "
                f"weights, which cannot hold more than {_LARGEST_LOG:g}."
            )
        yield scope, np.exp(log_table)
