"""What the three kinds of model share: variables, and factors checked as they are added.

A call that is refused leaves the model as it was. Arrays are copied in and never written to again.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any, Literal, Self, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from raybp.arrays import Floats, Ints, Longs
from raybp.display import html_table, listed
from raybp.errors import ModelError
from raybp.model.copies import copy_ids, copy_values
from raybp.model.factors import Factor, FactorGroup, FrozenModel, merge_groups
from raybp.model.kind import Kind, KindName, Shape
from raybp.model.labelled import BY_POSITION, by_labels, pandas_parts
from raybp.model.names import Name, Names, name_text
from raybp.model.scopes import Scopes

MAX_VARIABLES = 2**31 - 2
MAX_STATES = 2**20
MAX_ARITY = 60
MAX_KIND_ARITY = 1_000_000
MAX_LOG_VALUE = 1e100
NEGATIVE_ROUNDING = 1e-5  # Sums in float32, or of six printed digits, err by less.

Form = Literal["weights", "logs", "energies"]


def as_floats(values: ArrayLike, what: str) -> Floats:
    """Return a private float64 copy of `values`."""
    try:
        if np.iscomplexobj(values):
            raise TypeError("complex numbers are not weights")
        return np.array(values, dtype=np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"{what} is not a rectangular array of numbers: {error}") from None


def check_entries(values: Floats, logarithmic: bool, what: str) -> None:
    """Refuse what is not a weight, or the log of one."""
    if not values.size:
        return
    low, high = values.min(), values.max()
    if np.isnan(high):
        raise ModelError(f"{what} has an entry that is not a number (NaN).")
    if high == np.inf:
        raise ModelError(f"{what} has an entry of infinite weight.")
    if not logarithmic and low < 0:
        raise ModelError(f"{what} has a negative entry ({low:g}).")
    if logarithmic and max(high, -low) > MAX_LOG_VALUE:
        largest = np.abs(values[np.isfinite(values)]).max(initial=0)
        if largest > MAX_LOG_VALUE:
            raise ModelError(
                f"{what} has an entry of size {largest:g}, past the limit of {MAX_LOG_VALUE:g}. "
                "Use an infinity for an impossible combination."
            )


def without_rounding_negatives(tables: Floats) -> Floats:
    """Return a stack of tables with 0 for each tiny negative, such as 1 minus the rest of a row leaves."""
    if not (tables < 0).any():
        return tables
    totals = np.clip(tables, 0, 1).sum(axis=tuple(range(1, tables.ndim)), keepdims=True)
    return np.where((tables < 0) & (tables >= -NEGATIVE_ROUNDING * np.minimum(totals, 1)), 0.0, tables)


def as_name_list(names: Any, known: Names | None = None) -> list[Name]:
    """Return names as a list. One name alone is a list of one, even a tuple if it is among the `known`."""
    return [names] if (known or Names()).is_one(names) else list(names)


def _refuse_set(names: object, what: str) -> None:
    """A set's order changes with the hash seed, and would silently permute a table."""
    if isinstance(names, set | frozenset) and len(names) > 1:
        raise ModelError(f"{what} are a set, which has no order. Give them as a list.")


def _checked_states(name: object, states: Any) -> tuple[int, tuple[str, ...] | None]:
    """Return a variable's number of states, and their names if they have any."""
    if isinstance(states, Integral):
        return int(states), None
    if not isinstance(states, Iterable) or isinstance(states, str):
        raise ModelError(f"The states of {name!r} must be a list of names or a count, not {states!r}.")
    _refuse_set(states, f"The states of {name!r}")
    given = list(islice(states, MAX_STATES + 1))
    count = len(given)
    if count > MAX_STATES:
        raise ModelError(f"Variable {name!r} has more states than the limit of {MAX_STATES:,}.")
    labels = tuple(name_text(s) if isinstance(s, tuple) else str(s) for s in given)
    if len(set(labels)) < count:
        repeated = Counter(labels).most_common(1)[0][0]
        raise ModelError(f"Variable {name!r} has the state {repeated!r} twice.")
    are_indexes = not any(isinstance(s, str) for s in given) and labels == tuple(map(str, range(count)))
    return count, None if are_indexes else labels


class Model:
    """The base of BayesianNetwork, MarkovNetwork and FactorGraph."""

    _SUMMARY_HEADER: tuple[str, ...] = ("States",)

    def __init__(self, name: str = "") -> None:
        self.name = name
        self._names = Names()
        self._cardinalities = np.empty(16, np.int32)  # Doubles as it fills, so adding one by one is linear.
        self._sizes: set[int] = set()  # The fewest and the most states of each batch of variables.
        self._groups: list[FactorGroup] = []
        self._factor_count = self._state_count = 0
        self._factor_names: dict[int, str] = {}
        self._frozen: FrozenModel | None = None

    @classmethod
    def from_groups(
        cls,
        name: str,
        names: Names,
        cardinalities: np.ndarray,
        groups: Iterable[FactorGroup],
        factor_names: dict[int, str],
    ) -> Self:
        """Return a model of variables and factors that have been checked already, as a store's have.

        The factors are numbered in the order given. `names` and the groups' arrays are kept, not copied.
        """
        model = cls(name)
        model._reserve_variables(names.count, cardinalities, "A variable")
        model._names, model._factor_names = names, dict(factor_names)
        for group in groups:
            model._append_group(
                Scopes(group.scopes), group.values, group.logarithmic, group.kind, group.states
            )
        return model

    def __repr__(self) -> str:
        title = f" {self.name!r}" if self.name else ""
        size = f"{self.variable_count:,} variables, {self.factor_count:,} factors"
        return f"<{type(self).__name__}{title}: {size}>"

    def _repr_html_(self) -> str:
        rows = ((self._names.variable(v), *self._summary_of(v)) for v in range(self.variable_count))
        return html_table(repr(self)[1:-1], ("Variable", *self._SUMMARY_HEADER), rows, self.variable_count)

    def _summary_of(self, variable: int) -> tuple[str, ...]:
        return (listed(self._names.states(variable, int(self._cardinalities[variable]))),)

    @property
    def variables(self) -> Sequence[Name]:
        """The variables' names, in the order they were added."""
        return list(self._names.variables) if self._names.any_given else self._names.variables

    @property
    def variable_count(self) -> int:
        return self._names.count

    @property
    def factor_count(self) -> int:
        return self._factor_count

    @property
    def cardinalities(self) -> Ints:
        """Each variable's number of states."""
        view = self._cardinalities[: self.variable_count]
        view.flags.writeable = False
        return view

    @property
    def groups(self) -> tuple[FactorGroup, ...]:
        """The factors as they were added. Unlike a frozen model's, these show every table that is shared."""
        return tuple(self._groups)

    def id_of(self, variable: Name) -> int:
        """Return a variable's position in `variables`."""
        return self._names.id_of(variable)

    def states(self, variable: Name) -> list[Name]:
        """Return the names of a variable's states."""
        index = self.id_of(variable)
        return list(self._names.states(index, int(self._cardinalities[index])))

    def factors(self) -> Iterator[Factor]:
        """Yield the factors in the order they were added."""
        for group in self._groups:
            scopes = group.scopes.tolist()
            for row, factor in enumerate(group.ids.tolist()):
                scope = tuple(map(self._names.variable, scopes[row]))
                yield Factor(self._factor_names.get(factor, factor), scope, group, row)

    def add_variable(self, name: Name, states: int | Iterable[object] = 2) -> int:
        """Add a variable with the given state names, or that many unnamed states. Return its id."""
        if not isinstance(name, str | Integral | tuple) or isinstance(name, bool) or name == "":
            raise ModelError(f"A variable's name must be text that is not empty, not {name!r}.")
        if self._names.find(name) is not None:
            raise ModelError(f"There is already a variable {name!r}.")
        count, labels = _checked_states(name, states)
        index = self._reserve_variables(1, count, f"Variable {name!r}")
        self._names.append(None if name == index else name_text(name), labels)
        return index

    def add_variables(self, shape: int | Sequence[int] | Iterable[str], states: ArrayLike = 2) -> Longs:
        """Add unnamed variables in a `shape`, or one for each of a list of names. Return their ids in that shape.

        states: one count for all. For a shape, also an array of counts that broadcasts to it; for names, the
        names of the states.
        """
        _refuse_set(shape, "The names")
        if isinstance(shape, Iterable) and not isinstance(shape, str) and getattr(shape, "ndim", 1) == 1:
            are_names = hasattr(shape, "name")  # A column from pandas is never a shape.
            listed = list[Any](shape.tolist() if hasattr(shape, "tolist") else shape)
            shape = listed = list(map(name_text, listed)) if are_names else listed
            if any(isinstance(name, str) for name in listed):
                return self._add_named(listed, states)
        sizes = np.atleast_1d(cast(Any, shape))
        if sizes.ndim != 1 or (sizes.size and (sizes.dtype.kind not in "iu" or sizes.min() < 0)):
            raise ModelError(f"The shape must be whole numbers that are not negative, not {shape!r}.")
        dimensions = tuple(sizes.tolist())
        count = math.prod(dimensions)
        counts = np.asarray(states)
        if counts.size and counts.dtype.kind not in "iu":
            raise ModelError(
                "states must be whole numbers here. Only variables with names have named states."
            )
        if counts.ndim:
            try:
                counts = np.broadcast_to(counts, dimensions).ravel()
            except ValueError:
                raise ModelError(
                    f"states has shape {counts.shape}, but the variables {dimensions}."
                ) from None
        first = self.variable_count
        if (taken := self._names.taken_index(range(first, first + min(count, MAX_VARIABLES)))) is not None:
            raise ModelError(f"The new variable {taken} would have the name of an existing one.")
        self._reserve_variables(count, counts, "A variable")
        self._names.count += count
        return np.arange(first, first + count).reshape(dimensions)

    def _add_named(self, names: list[Any], states: Any) -> Longs:
        for name in (name for name in names if not isinstance(name, str) or not name):
            raise ModelError(f"A variable's name must be text that is not empty, not {name!r}.")
        if len(set(names)) < len(names):
            raise ModelError(f"The name {Counter(names).most_common(1)[0][0]!r} comes twice.")
        for name in (name for name in names if self._names.count and self._names.find(name) is not None):
            raise ModelError(f"There is already a variable {name!r}.")
        count, labels = _checked_states(names[0], states)
        first = self._reserve_variables(len(names), count, f"Variable {names[0]!r}")
        self._names.extend(list(map(str, names)), labels)
        return np.arange(first, first + len(names))

    def add_checked(self, scopes: Ints, weights: Floats) -> None:
        """Add tables of one shape that a reader has checked already. The arrays are kept, not copied."""
        self._append_group(Scopes(scopes), weights, False)

    def freeze(self) -> FrozenModel:
        """Check that the model is complete, and return a form of it that later changes do not reach."""
        if self._frozen is None:
            self._frozen = self._build_frozen()
            vars(self._frozen)["state_count"] = self._state_count  # It need not count again.
        return self._frozen

    def copy(self) -> Self:
        """Return a model that can be added to without changing this one."""
        return self._copy_as(type(self))

    def with_same_variables(self, kind: type["AnyModel"]) -> "AnyModel":
        """Return a model of the given kind with this one's name, variables and states, and no factors."""
        return kind.from_groups(self.name, self._names.copy(), self.cardinalities, (), {})

    def _copy_as(self, kind: type["AnyModel"]) -> "AnyModel":
        return kind.from_groups(
            self.name, self._names.copy(), self.cardinalities, self._groups, self._factor_names
        )

    def _build_frozen(self) -> FrozenModel:
        # A view that repeats one table, as untying leaves, needs only that one.
        groups = merge_groups(
            [g if g.shared or g.values.strides[0] else replace(g, values=g.values[:1]) for g in self._groups]
        )
        return FrozenModel(self._names.copy(), self.cardinalities, groups, dict(self._factor_names))

    def _reserve_variables(self, count: int, states: int | np.ndarray, what: str) -> int:
        first = self.variable_count
        if first + count > MAX_VARIABLES:
            raise ModelError(f"{first + count:,} variables are past the limit of {MAX_VARIABLES:,}.")
        if count:
            extremes = (states,) if isinstance(states, int) else (int(states.min()), int(states.max()))
            for extreme in extremes:
                if not 1 <= extreme <= MAX_STATES:
                    raise ModelError(f"{what} has {extreme:,} states, but needs from 1 to {MAX_STATES:,}.")
            self._sizes.update(extremes)
        if first + count > self._cardinalities.size:
            grown = np.empty(max(first + count, 2 * first), np.int32)
            grown[:first] = self._cardinalities[:first]
            self._cardinalities = grown
        self._cardinalities[first : first + count] = states
        is_array = isinstance(states, np.ndarray) and states.ndim
        self._state_count += int(np.sum(states, dtype=np.int64)) if is_array else count * int(states)
        self._frozen = None
        return first

    def _scope_of(self, variables: Name | Iterable[Name], *last: Name) -> Ints:
        """Return named variables as the scopes of a group of one."""
        _refuse_set(variables, "A table's variables")
        names = (*as_name_list(variables, self._names), *last)
        return np.array([[self.id_of(name) for name in names]], np.int32)

    def _describe(self, scope: np.ndarray) -> str:
        return "(" + ", ".join(str(self._names.variable(v)) for v in scope.tolist()) + ")"

    def _checked_scopes(self, scopes: ArrayLike, values: object = None) -> Scopes:
        try:
            ids = np.asarray(scopes)
        except ValueError:
            raise ModelError("The scopes differ in length. Add each arity in a call of its own.") from None
        if ids.ndim == 2 and ids.size and isinstance(ids[0, 0], str):
            ids = np.reshape(self._names.ids_of(ids.ravel()), ids.shape)
        if ids.ndim != 2 or (ids.size and ids.dtype.kind not in "iu"):
            raise ModelError(
                f"scopes must be names or integer ids, of shape (factors, arity), not {ids.dtype} of shape {ids.shape}."
            )
        limit = MAX_KIND_ARITY if isinstance(values, Kind) else MAX_ARITY
        if ids.shape[1] > limit:
            raise ModelError(f"A factor on {ids.shape[1]:,} variables is past the limit of {limit:,}.")
        copy, consecutive = copy_ids(ids, self.variable_count)
        if copy is None:
            unknown = ids.min() if ids.min() < 0 else ids.max()
            raise ModelError(
                f"A scope has the id {unknown}, but there are {self.variable_count:,} variables."
            )
        ids = (checked := Scopes(copy, consecutive)).extremes
        ordered = np.sort(ids, axis=1) if ids.shape[1] > 2 else ids
        repeats = ordered[:, 1:] == ordered[:, :-1]
        if repeats.any():
            raise ModelError(
                f"The scope {self._describe(ids[repeats.any(axis=1).argmax()])} repeats a variable."
            )
        return checked

    def _common_shape(self, scopes: Scopes) -> Shape:
        ids = scopes.ids
        shape = tuple(self._cardinalities[ids[0]].tolist())
        for axis, size in enumerate(shape) if len(ids) > 1 and len(self._sizes) > 1 else ():
            differs = self._cardinalities[scopes.column(axis)] != size
            if differs.any():
                raise ModelError(
                    f"The scopes {self._describe(ids[0])} and {self._describe(ids[differs.argmax()])} differ "
                    "in their numbers of states. Add each shape in a call of its own."
                )
        return shape

    def _append_kind(self, scopes: Scopes, kind: Kind) -> Ints:
        if not (count := len(scopes.ids)):
            return np.empty(0, np.int32)
        shape, rule = self._common_shape(scopes), type(kind)
        what = f"The array of {rule.__name__} parameters"
        for part in pandas_parts(list(vars(kind).values())):
            if not all(axis.dtype.kind in "iu" and axis.is_monotonic_increasing for axis in part.axes):
                raise ModelError(
                    f"{rule.__name__} cannot match its parameters to their labels. {BY_POSITION}"
                )
        try:
            rows = np.atleast_2d(as_floats(kind.rows(shape), what))
        except ModelError:
            raise
        except ValueError as error:
            raise ModelError(f"{what} is ragged: {error}") from None
        if rows.ndim != 2 or len(rows) not in (1, count):
            raise ModelError(f"{what} has shape {rows.shape}, but needs one row or {count:,}.")
        check_entries(rows, True, what)
        if len(shape) < 2 or not rule.passes_messages():
            return self._append_group(scopes, rule.log_tables(rows, shape), True)
        return self._append_group(scopes, rows, True, KindName.of(rule), shape)

    def _checked_tables(self, scopes: Scopes, tables: ArrayLike, form: Form, what: str) -> Floats:
        """Return weights, or logs for the other forms, of shape (n, *shape) or (1, *shape) if all share one."""
        count, arity = scopes.ids.shape
        if not count:
            return as_floats(tables, what)
        shape = self._common_shape(scopes)
        tables = by_labels(tables, scopes.ids, shape, self._names, what)
        values, are_plain = copy_values(
            tables, partial(as_floats, what=what), MAX_LOG_VALUE * (form != "weights")
        )
        if values.shape not in (shape, (1, *shape), (count, *shape)):
            stacked = f", or {(count, *shape)} for a table each" if count > 1 else ""
            raise ModelError(
                f"{what} has shape {values.shape}, but {self._describe(scopes.ids[0])} needs {shape}{stacked}."
            )
        values = values[None] if values.ndim == arity else values
        if are_plain and form != "energies":
            return values
        if form == "weights":
            values = without_rounding_negatives(values)
        elif form == "energies":
            np.negative(values, out=values)
        check_entries(values, form != "weights", what)
        return values

    def _append_group(
        self,
        scopes: Scopes,
        values: Floats,
        logarithmic: bool,
        kind: str = "table",
        states: Shape | None = None,
    ) -> Ints:
        first, self._factor_count = self._factor_count, self._factor_count + len(scopes.ids)
        ids = np.arange(first, self._factor_count, dtype=np.int32)
        if ids.size:
            for array in (ids, scopes.ids, values):
                array.setflags(write=False)
            self._groups.append(FactorGroup(ids, scopes.ids, values, logarithmic, kind, states))
            if scopes.consecutive:
                vars(self._groups[-1])["consecutive"] = True  # It need not look again.
            self._frozen = None
        return ids


AnyModel = TypeVar("AnyModel", bound=Model)
