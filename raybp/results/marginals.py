"""Results with an entry for each variable, which can be a folder of Parquet files; and marginals."""

from collections.abc import Callable, ItemsView, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

from raybp.arrays import Floats, Ints
from raybp.model import Name
from raybp.results.base import LogZ, Result, bounds_text
from raybp.results.values import Distribution, Values

if TYPE_CHECKING:
    import pandas
    import pyarrow

    from raybp.files.staging import StagedWrite
    from raybp.results.explanation import Explanation
    from raybp.store.kept_messages import KeptFile
    from raybp.store.result_files import ResultFiles

TYPE_COLUMNS = ["type", "id"]
_MOST_SHOWN = 40


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PerVariable(Result):
    """A result with a value for each variable, held in memory or in Parquet files."""

    content: Values

    @property
    def ids(self) -> Ints | None:
        """The ids of the variables asked about, sorted. None: all."""
        return self.content.ids

    @property
    def path(self) -> str:
        """The folder of Parquet files: the query's `output`, or a temporary one that lasts as long as the result."""
        return self._files.folder.location

    def tables(self) -> Iterator["pyarrow.Table"]:
        """Yield the result as Arrow tables, a part at a time."""
        return self._files.tables()

    def to_pandas(self) -> "pandas.DataFrame":
        if self.source.store is None and self.content.is_in_memory:
            return super().to_pandas()
        import pyarrow

        return pyarrow.concat_tables(self.tables()).to_pandas()

    def json_entries(self) -> tuple[str, Iterator[tuple[str, Any]], dict[str, Any]]:
        """Return the name of the long JSON field, its entries one by one, and the short fields."""
        raise NotImplementedError

    def committed(self, staged: "StagedWrite | None", kept: "Sequence[KeptFile] | None" = None) -> Self:
        """Write the result's files to a staged write, if there is one, and beside them all that it claims."""
        if staged:
            claims, source = self.claims(), self.source
            del claims["format_version"]  # The folder has its own.
            summary = self.json_entries()[2] | claims | {"model": source.store and source.store.fingerprint}
            summary |= {"typed": True} if source.is_typed else {}
            if kept is not None:
                schema = source.store.manifest.schema if source.store else None
                summary |= {"numbering": source.numbering, "series": schema and schema.series_names}
            self.content.commit(staged, summary, kept)
        return self

    def _arrow_tables(self) -> Iterator["pyarrow.Table"]:
        return (
            super()._arrow_tables()
            if self.source.store is None and self.content.is_in_memory
            else self.tables()
        )

    def _with_types(self, rows: Iterator[Sequence[Any]]) -> Iterator[Sequence[Any]]:
        """In a graph with node types, a row ends in the two halves of its variable's name."""
        return ((*row, *row[0].split(":", 1)) for row in rows) if self.source.is_typed else rows

    @property
    def _files(self) -> "ResultFiles":
        if self.content.files is None:
            from raybp.store.result_files import new_result

            with new_result(None) as staged:
                self.committed(staged)
        assert self.content.files is not None
        return self.content.files

    def _fields(self) -> dict[str, Any]:
        name, entries, others = self.json_entries()
        return {name: dict(entries), **others}


class _Items(ItemsView):
    _mapping: "Marginals"

    def __iter__(self) -> Iterator[Any]:
        return self._mapping.content.distributions()


class _Distributions(ValuesView):
    _mapping: "Marginals"

    def __iter__(self) -> Iterator[Any]:
        return (distribution for _, distribution in self._mapping.items())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Marginals(PerVariable, Mapping[Name, Distribution]):
    """result[variable][state] is a probability. Variables are in the model's order, or in a large store's."""

    log_z: float
    # Proven. Each is log_z itself if that is exact, and None if the method gives no such bound.
    log_z_upper_bound: float | None = None
    log_z_lower_bound: float | None = None

    @property
    def flat(self) -> Floats:
        """Every state of every variable of the model, end to end."""
        return self.content.array

    def __getitem__(self, variable: Name) -> Distribution:
        return self.content.distribution(variable)

    def __iter__(self) -> Iterator[Name]:
        return (name for name, _ in self.items())

    def __len__(self) -> int:
        return len(self.content)

    def __repr__(self) -> str:
        lines = [f"{self._caption()}"]
        for name, distribution in islice(self.items(), _MOST_SHOWN):
            states = [f"{state}={value:.4g}" for state, value in islice(distribution.items(), 12)]
            lines.append(f"  {name}: {'  '.join(states)}{' ...' if len(distribution) > 12 else ''}")
        if len(self) > _MOST_SHOWN:
            lines.append(f"  ... and {len(self) - _MOST_SHOWN:,} more")
        return "\n".join(lines)

    def items(self) -> _Items:
        return _Items(self)

    def values(self) -> _Distributions:
        return _Distributions(self)

    def probabilities(self, variables: Any) -> Floats:
        """Return an array in the shape of `variables` (a name, names or an array of ids), plus an axis of states."""
        return self.content.probabilities(variables)

    def explain(self, variable: Name) -> "Explanation":
        """Return what pushed a variable: its prior, evidence and messages. The query must have kept these."""
        from raybp.results.explanation import Explanation, explain

        files, states = self._files, list(self[variable])
        claims = {each.name: getattr(self, each.name) for each in fields(Result)}
        return Explanation(**explain(files, self.content.label_of(variable), states), **claims)

    @property
    def summary(self) -> str:
        bounds = "" if self.exact else bounds_text(self.log_z_lower_bound, self.log_z_upper_bound)
        return f"log Z = {self.log_z:.6f} ({self.quality}){bounds and ', '}{bounds}"

    @property
    def columns(self) -> list[str]:
        return ["variable", "state", "probability"] + TYPE_COLUMNS * self.source.is_typed

    def rows(self) -> Iterator[Sequence[Any]]:
        return self._with_types((name, *entry) for name, each in self.items() for entry in each.items())

    def json_entries(self) -> tuple[str, Iterator[tuple[str, Any]], dict[str, Any]]:
        entries = ((str(name), {str(s): p for s, p in each.items()}) for name, each in self.items())
        names = ("log_z", "log_z_upper_bound", "log_z_lower_bound")
        return "marginals", entries, {name: getattr(self, name) for name in names}

    def _row_count(self) -> int:
        return self.content.state_count()

    def _caption(self) -> str:
        return f"Marginals ({self.quality}), log Z = {self.log_z:.6g}"


class DeferredMarginals(Marginals):
    """Exact marginals that did not need all of the evidence. log Z is found when it is first read."""

    find_log_z: Callable[[], LogZ]

    def _log_z(self) -> float:
        return self.find_log_z().value

    log_z, log_z_upper_bound, log_z_lower_bound = map(cached_property, [_log_z] * 3)
