"""Models that are a product of factors: p(x) = prod f(x) / Z."""

from collections.abc import Iterable
from typing import Self

from numpy.typing import ArrayLike

from raybp.arrays import Ints
from raybp.errors import ModelError
from raybp.model.base import Form, Model
from raybp.model.kind import Kind
from raybp.model.names import Name


class _Undirected(Model):
    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return a model of this kind with the variables and factors of a complete model of any kind."""
        model.freeze()
        return model._copy_as(cls)

    def _add(
        self, scopes: ArrayLike, tables: ArrayLike | Kind | None, others: ArrayLike | None, other_form: Form
    ) -> Ints:
        given = others if tables is None else tables
        if given is None or (tables is not None and others is not None):
            raise ModelError(f"Give a factor's values in one form: as weights or as {other_form}.")
        checked = self._checked_scopes(scopes, given)
        if isinstance(given, Kind):
            if tables is None and other_form == "energies":
                raise ModelError("A kind goes in place of the table, not of the energy.")
            return self._append_kind(checked, given)
        what = (
            f"The table on {self._describe(checked.ids[0])}"
            if len(checked.ids) == 1
            else "The array of tables"
        )
        values = self._checked_tables(checked, given, other_form if tables is None else "weights", what)
        return self._append_group(checked, values, tables is None)

    def _named(self, ids: Ints, name: str | None) -> int:
        if name is not None:
            self._factor_names[int(ids[0])] = str(name)
        return int(ids[0])


class FactorGraph(_Undirected):
    """Variables and the factors on them, added one at a time by name or in bulk from arrays."""

    def add_factor(
        self,
        scope: Name | Iterable[Name],
        table: ArrayLike | Kind | None = None,
        *,
        log_table: ArrayLike | None = None,
        name: str | None = None,
    ) -> int:
        """Add a factor with an axis per variable of `scope`, and return its id. No scope: a constant."""
        return self._named(self._add(self._scope_of(scope), table, log_table, "logs"), name)

    def add_factors(
        self,
        scopes: ArrayLike,
        tables: ArrayLike | Kind | None = None,
        *,
        log_tables: ArrayLike | None = None,
    ) -> Ints:
        """Add n factors of one shape and return their ids.

        scopes: (n, arity) ids or names. tables or log_tables: (n, k, ...), or (k, ...) shared by all.
        In place of tables, a kind such as raybp.kinds.Potts(0.5).
        """
        return self._add(scopes, tables, log_tables, "logs")


class MarkovNetwork(_Undirected):
    """Potentials on cliques, given as tables or as energies: p = exp(-E) / Z."""

    def add_factor(
        self,
        scope: Name | Iterable[Name],
        table: ArrayLike | Kind | None = None,
        *,
        energy: ArrayLike | None = None,
        name: str | None = None,
    ) -> int:
        """Add a potential with an axis per variable of `scope`, and return its id."""
        return self._named(self._add(self._scope_of(scope), table, energy, "energies"), name)

    def add_factors(
        self, scopes: ArrayLike, tables: ArrayLike | Kind | None = None, *, energies: ArrayLike | None = None
    ) -> Ints:
        """Add n potentials of one shape and return their ids. Shapes are as in FactorGraph.add_factors."""
        return self._add(scopes, tables, energies, "energies")
