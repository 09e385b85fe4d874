"""Generated models, written a part at a time."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from raybp.arrays import Floats, Longs, distinct
from raybp.errors import UnknownNameError, suggest
from raybp.files.paths import AnyPath
from raybp.files.staging import StagedWrite
from raybp.formats.registry import check_store_name
from raybp.generate.families import Grid, ising, ldpc, potts, power_law, tree
from raybp.quantities import check_count
from raybp.store.manifest import Manifest, PartEntry
from raybp.store.model import StoredModel
from raybp.store.parts import FACTORS_PER_PART, PartContent, unnumbered, write_part
from raybp.store.saving import check_totals, commit, new_store, part_count, save_model
from raybp.store.workers import workers_on

FAMILIES: dict[str, Any] = {
    "ising": ising,
    "potts": potts,
    "tree": tree,
    "ldpc": ldpc,
    "power-law": power_law,
}
_TRIAL_SIZE = 6

# Given a range of variables: their unary log tables, their edges, and those edges' log tables.
Drawing = Callable[[int, int], tuple[Floats, Longs, Floats]]


@dataclass(frozen=True)
class _Attachment:
    """A graph in which each variable draws its edges to earlier ones, so that a range needs no other."""

    size: int
    states: int
    spread: float
    field_spread: float | None
    seed: int
    degree: float | None = None  # None: a tree.
    exponent: float = 0.0

    def __call__(self, low: int, high: int) -> tuple[Floats, Longs, Floats]:
        random = np.random.default_rng([self.seed, low])
        later = np.arange(max(low, 1), high)
        if self.degree is None:
            earlier = random.integers(later)
        else:
            before = self._mass(later)
            chance = (self._mass(later + 1) - before) * before / self._mass(self.size) ** 2
            later = np.repeat(later, random.poisson(self.size * self.degree * chance))
            earlier = np.minimum(self._at_mass(random.random(later.size) * self._mass(later)), later - 1)
            later, earlier = np.divmod(distinct([later * self.size + earlier]), self.size)
        field_spread = self.spread if self.field_spread is None else self.field_spread
        return (
            random.uniform(-field_spread, field_spread, (high - low, self.states)),
            np.stack([earlier, later], axis=1),
            random.uniform(-self.spread, self.spread, (later.size, self.states, self.states)),
        )

    def bounds(self, parts: int) -> Longs:
        """Where parts begin, for each to draw about as many edges."""
        shares = np.arange(parts + 1) / parts
        starts: np.ndarray = shares * self.size
        if self.degree is not None:
            starts = self._at_mass(np.sqrt(shares) * self._mass(self.size))
        return np.unique([0, *np.minimum(starts[1:-1], self.size), self.size]).astype(np.int64)

    def _mass(self, count: Any) -> Any:
        """The weight of the first so many variables, as an integral that can be inverted."""
        power = self._power
        return ((count + 0.5) ** power - 0.5**power) / power

    def _at_mass(self, mass: Floats) -> Longs:
        power = self._power
        return np.maximum((mass * power + 0.5**power) ** (1 / power) - 0.5, 0).astype(np.int64)

    @property
    def _power(self) -> float:
        return max(1 - 1 / (self.exponent - 1), 1e-6)


def write_generated(
    family: str, output: AnyPath, parts: int | None, cluster: Any, given: dict[str, Any]
) -> StoredModel:
    family = str(family).replace("_", "-")
    if family not in FAMILIES:
        raise UnknownNameError(f"There is no family of models {family!r}. {suggest(family, FAMILIES)}")
    check_store_name(output)
    bound = inspect.signature(FAMILIES[family]).bind(**given)
    bound.apply_defaults()
    settings, size = bound.arguments, bound.arguments["size"]
    check_count("size", size, 1)
    FAMILIES[family](**settings | {"size": min(size, _TRIAL_SIZE)})  # Refuses wrong settings.
    is_grid, states = family in ("ising", "potts"), settings.get("states", 2)
    variables = size * size if is_grid else size
    edges = 2 * variables if is_grid else int(size * settings.get("degree", 2) / 2)
    check_totals(variables, variables + edges)
    if family == "ldpc" or (not is_grid and edges * states**2 <= 4 * FACTORS_PER_PART):
        return save_model(FAMILIES[family](**settings), output, parts)
    count = part_count(parts, variables + edges, 8 * edges * states**2 * (settings.get("coupling") is None))
    drawing: Drawing
    if is_grid:
        drawing = Grid(family, **{"states": states} | settings)
        bounds = np.unique(np.arange(count + 1) * size // count) * size
    else:
        drawing = _Attachment(**settings)
        bounds = drawing.bounds(count)
    with new_store(output) as staged:
        tasks = [
            (staged, i, bounds.size - 1, drawing, *ends) for i, ends in enumerate(pairwise(bounds.tolist()))
        ]
        entries = workers_on(cluster, staged.is_in_reach).map(_write, tasks)
        return commit(staged, Manifest("FactorGraph", family, "position", parts=entries))


def _write(staged: StagedWrite, index: int, count: int, drawing: Drawing, low: int, high: int) -> PartEntry:
    log_unary, edges, log_pairwise = drawing(low, high)
    groups = [
        unnumbered(0, np.arange(low, high)[:, None], log_unary, True),
        unnumbered(1, edges, log_pairwise, True, int(isinstance(drawing, _Attachment))),
    ]
    variables = pa.table({"cardinality": np.full(high - low, log_unary.shape[-1], np.int32)})
    return write_part(staged, index, count, PartContent(low, variables, groups))
