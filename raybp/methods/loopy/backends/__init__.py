"""A back end owns a loopy shard's messages, and does all the arithmetic on them."""

from typing import TYPE_CHECKING, Protocol

from raybp.arrays import Flags, Floats, Ints, Longs
from raybp.model.query import Query
from raybp.runtime.shard import Steps

if TYPE_CHECKING:
    from raybp.methods.loopy.backends.general import LoopyState


class Backend(Protocol):
    """It is built from a GraphPart, for sum-product or for max-sum. Only `host` moves the messages anywhere."""

    message_count: int
    log_bound: float  # This shard's share of the bound at which messages saturate.
    log_base: Floats  # Per state: unary factors, the query, and all that other shards contribute.

    @property
    def vectorises(self) -> bool:
        """Whether synchronous rounds are far cheaper per update than a schedule's."""

    @property
    def host(self) -> "LoopyState":
        """The messages as arrays in this process, for schedules, decoding and factor beliefs."""

    def begin(self, query: Query, log_bound: float, warm: bool) -> None:
        """Lay a query over the graph, and start from uniform messages or, if `warm`, from the last query's."""

    def synchronous_rounds(
        self, damping: float, most: int, measure: bool, settled_at: float
    ) -> Steps[list[float]]:
        """Run from one to `most` rounds, stopping after a residual below `settled_at`. Return their residuals."""

    def log_product(self, states: Longs) -> Floats:
        """Return the log of the product of this shard's messages at the given states."""

    def rebase(self, variables: Ints) -> None:
        """Take note that `log_base` has changed at these variables."""

    def multiply_out(self) -> None:
        """Recompute every product from the messages, which clears the drift of corrections."""

    def begin_trial(self, tolerance: float, unsettled: Flags) -> Steps[tuple[float, float]]:
        """Show the products that undamped messages would give. Return the largest residual and miscalibration."""

    def end_trial(self, tolerance: float, unsettled: Flags) -> float:
        """Go back to the products of the stored messages, and return the most that a belief had moved."""

    def probabilities(self) -> Floats:
        """Return the beliefs, end to end."""

    def bethe(self) -> tuple[Floats, float]:
        """Return the beliefs, and this shard's terms of the Bethe log Z: -inf if a belief has no weight."""

    def read(self, offset: int, length: int) -> Floats:
        """Return a copy of some of the messages, in the form that checkpoints hold."""

    def write(self, offset: int, values: Floats) -> None:
        """Undo `read`, just after `begin`."""
