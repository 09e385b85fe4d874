"""The scopes of factors that are being added to a model."""

from typing import Any, NamedTuple

from raybp.arrays import Ints, as_index


class Scopes(NamedTuple):
    """ids: (factors, arity). consecutive: each row is known to be the one before plus 1, as along a chain."""

    ids: Ints
    consecutive: bool = False

    @property
    def extremes(self) -> Ints:
        """Enough rows to have any repeat within a scope, and any pair of ids that falls."""
        return self.ids[:1] if self.consecutive else self.ids

    def column(self, axis: int) -> Any:
        """Return an index of the variables on one axis."""
        if self.consecutive:
            return slice(int(self.ids[0, axis]), int(self.ids[-1, axis]) + 1)
        return as_index(self.ids[:, axis])
