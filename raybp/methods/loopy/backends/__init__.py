"""A back end owns a loopy shard's messages, and does all the arithmetic on them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from raybp.arrays import Flags, Floats, Ints, Longs
from raybp.methods.iterative import Check, Round
from raybp.methods.sharding.shard import Term
from raybp.model.query import Query
from raybp.runtime.shard import Steps

if TYPE_CHECKING:
    from raybp.methods.loopy.backends.decoding import Decoder
    from raybp.methods.loopy.backends.state import LoopyState
    from raybp.methods.loopy.kernels.graph import Graph


class Link(NamedTuple):
    """The variables that are mirrored here and at home on a peer, or the other way round."""

    peer: int
    to_home: bool


class Backend(Protocol):
    """It is built from a GraphPart, for sum-product or for max-sum.

    A pass raises Contradiction once any variable is known to have no possible state.
    """

    message_count: int
    log_bound: float  # This shard's share of the bound at which messages saturate.
    layout: "LoopyState"  # Its tables and indexes. Read its messages and beliefs only through `host`.

    @property
    def unsettled(self) -> Flags | None:
        """Per variable: whether the last trial found it to move. None if only whole rounds can be run."""

    @property
    def host(self) -> "LoopyState":
        """The messages as arrays in this process, for schedules, decoding and factor beliefs.

        They may be read and written until the next pass.
        """

    def begin(self, query: Query, log_bound: float, warm: bool) -> Steps[None]:
        """Lay a query over the graph, and start from uniform messages or, if `warm`, from the last query's."""

    def synchronous_rounds(self, damping: float, most: int, settled_at: float) -> Steps[list[Round]]:
        """Run from one to `most` rounds, stopping after a residual below `settled_at`.

        If that is 0, only the last residual is measured.

        What other shards have sent is used once and then forgotten, so an exchange must follow.
        """

    def catch_up(self, share: float) -> Steps[None]:
        """Multiply out this share of the beliefs that the last round left for later, because no peer needs them.

        An exchange does so while its envelopes travel.
        """

    def multiply_out(self, forget: bool) -> Steps[None]:
        """Recompute every belief, which clears the drift of corrections. `forget`: what other shards have sent."""

    def send(self, link: Link) -> Floats:
        """Return the messages to the other end of a link."""

    def receive(self, link: Link, values: Floats) -> Ints:
        """Store the messages from the other end, and return the variables that this may change."""

    def begin_trial(self, tolerance: float) -> Steps[float]:
        """Compute every message undamped, and return the largest residual. Links now serve this trial."""

    def end_trial(self, residual: float) -> Steps[Check]:
        """Compare the trial's beliefs with the stored ones, and go back to those."""

    def decoder(self, shared: Ints, is_hurried: bool) -> Steps["Decoder"]:
        """After max-sum, return what decides the states. shared: the variables that other shards also have."""

    def log_score(self, query: Query, states: Ints) -> Steps[float]:
        """Return this shard's terms of an assignment's log score."""

    def probabilities(self, first: int = 0, end: int | None = None) -> Steps[Floats]:
        """Return the beliefs of a range of the variables, end to end."""

    def bethe(self, listed: bool) -> Steps[tuple[Floats, float]]:
        """Return the beliefs if `listed`, and this shard's terms of the Bethe log Z: -inf if a belief has no weight.

        On a shard with peers, the next trial or `bethe` may overwrite the beliefs.
        """

    def end(self) -> None:
        """After `bethe`, make room for the results. Until the next `begin`, beliefs may only be read."""

    def read(self, offset: int, length: int) -> Floats:
        """Return a copy of some of the messages, in the form that checkpoints hold."""

    def write(self, offset: int, values: Floats) -> None:
        """Undo `read`, just after `begin`."""


class SelectiveBackend(Backend, Protocol):
    """One that can also update only some messages, as all schedules but `synchronous` need."""

    is_dense: bool  # Whether the frontier is the whole graph, and so must be taken a step at a time.

    @property
    def graphs(self) -> "list[Graph]":
        """The arrays of `host`, with scratch for each thread."""

    def parallel_round(self, damping: float) -> Steps[Round]:
        """Run one synchronous round, and keep what other shards have sent."""

    def extend_frontier(self, variables: Ints | None) -> None:
        """Add the factors beside these variables to the frontier, or all factors."""

    def frontier_steps(
        self, damping: float, least: float, steps: int, most: int, updated: Flags
    ) -> Steps[Round]:
        """Make up to so many steps, for about `most` updates. Flag those in `updated`, unless it is empty."""


class Rule(NamedTuple):
    """How each case of a table is run."""

    damping: float
    tolerance: float
    most_rounds: int


class Answers(NamedTuple):
    """A row for each case."""

    table: np.ndarray  # Marginals, or after max-sum the state of each variable.
    log_z: Floats  # Or the log score. NaN if the case needs a run of its own.
    converged: Flags
    rounds: Ints
    residuals: Floats


class CaseBackend(Protocol):
    """Runs synchronous rounds on many cases of a whole graph."""

    layout: "LoopyState"

    def cases_at_once(self, rule: Rule) -> int:
        """Return how many make a step's work."""

    def answer(
        self,
        query: Query,
        terms: Iterable[Term],
        log_bound: float,
        columns: Longs | slice,
        rule: Rule,
        found: Answers,
    ) -> Steps[None]:
        """Fill in zeroed answers, with these columns of the states. terms: what each case adds to the query.

        For max-sum, the table starts with the known states, and -1 for the others.
        """
