"""The shard: a state machine that owns some nodes. It has no Ray, no clock and no I/O.

Each method subclasses Shard, and the driver sends it commands. A command that exchanges envelopes or takes
long is a generator. It yields the work it has just done, in updates, to let its host serve inboxes, deadlines
and Ctrl-C; or it yields None to sleep until mail comes.
"""

from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar, overload

import msgpack
import numpy as np

from raybp.arrays import Floats

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
Steps = Generator[float | None, None, Result]


@dataclass(frozen=True, eq=False)
class Envelope:
    """Arrays hold values, never increments.

    `run` is the epoch. It rises with every command, across recoveries too, so whatever a lost actor or an
    abandoned command sent is dropped on arrival.
    """

    run: int
    phase: str
    round: int
    source: int
    target: int
    arrays: tuple[np.ndarray, ...]

    @property
    def size(self) -> int:
        """Bytes on the wire."""
        return len(self.header()) + sum(array.nbytes for array in self.arrays)

    def header(self) -> bytes:
        """Arrays travel beside the header, not in it: Ray moves large ones ten times faster that way."""
        return msgpack.packb([self.run, self.phase, self.round, self.source, self.target])

    @classmethod
    def open(cls, header: bytes, arrays: tuple[np.ndarray, ...]) -> "Envelope":
        run, phase, number, source, target = msgpack.unpackb(header)
        return cls(run, phase, number, source, target, arrays)


@dataclass(frozen=True)
class Command(Generic[Result]):
    """A call for a shard to make. `command` builds one, with its types checked."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    before: tuple["Command[Any]", ...] = ()  # To do first. With any, the result is a list, of all in turn.


@overload
def command(
    function: Callable[Concatenate[Any, "Mailbox", Arguments], Steps[Result]],
    *arguments: Arguments.args,
    **_: Arguments.kwargs,
) -> Command[Result]: ...


@overload
def command(
    function: Callable[Concatenate[Any, "Mailbox", Arguments], Result],
    *arguments: Arguments.args,
    **_: Arguments.kwargs,
) -> Command[Result]: ...


def command(function: Any, *arguments: Any) -> Any:  # type: ignore[misc]
    """Return the command to call function(shard, mail, *arguments). A method may be overridden by the shard."""
    return Command(function, arguments)


@dataclass
class Status:
    """How far a shard is with its current command."""

    updates: int = 0
    residual: float = 0.0
    work: float = 0.0  # On a tree: table entries read and written.
    idle: bool = False  # In an asynchronous run: nothing to do until mail comes.
    sent: int = 0
    received: int = 0
    bytes_sent: int = 0


class SentMessage(NamedTuple):
    """One message, for a trace. The ends are nodes of a tree, or variable ids and ~factor ids."""

    source: int
    target: int
    probabilities: np.ndarray


class Batch(NamedTuple):
    """What a user's schedule selected, for a trace."""

    clock: int
    slowest_peer: int | None  # The least clock that the shard had heard.
    size: int


@dataclass
class Mailbox:
    """A running command's link to its peers and its host."""

    shard: int
    run: int
    status: Status = field(default_factory=Status)
    interrupted: bool = False
    inbox: list[Envelope] = field(default_factory=list)
    outbox: list[Envelope] = field(default_factory=list)
    messages: list[SentMessage] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    snapshot: Any = None  # For a trace of a run that never pauses.
    turn: str = ""  # Begins each phase, to keep apart the envelopes of commands that came together.

    def send(self, target: int, phase: str, *arrays: np.ndarray, number: int = 0) -> None:
        envelope = Envelope(self.run, self.turn + phase, number, self.shard, int(target), arrays)
        self.outbox.append(envelope)
        self.status.sent += 1
        self.status.bytes_sent += envelope.size

    def take(self, phase: str, number: int = 0) -> list[Envelope]:
        """Remove and return what has come for a phase and round."""
        phase = self.turn + phase
        taken = [each for each in self.inbox if each.phase == phase and each.round == number]
        if taken:
            self.inbox = [each for each in self.inbox if each.phase != phase or each.round != number]
            self.status.received += len(taken)
        return taken

    def exchange(
        self, phase: str, number: int, outgoing: Mapping[int, np.ndarray], sources: Collection[int]
    ) -> Steps[dict[int, np.ndarray]]:
        """Send each target its array, and wait for one array from each source."""
        for target, array in outgoing.items():
            self.send(target, phase, array, number=number)
        return self.wait_for(phase, number, sources)

    def wait_for(self, phase: str, number: int, sources: Collection[int]) -> Steps[dict[int, np.ndarray]]:
        """Wait for one array from each source."""
        heard = yield from self.hear(phase, number, sources)
        return {source: arrays[0] for source, arrays in heard.items()}

    def hear(
        self, phase: str, number: int, sources: Collection[int]
    ) -> Steps[dict[int, tuple[np.ndarray, ...]]]:
        """Wait for an envelope from each source, and return their arrays."""
        if self.outbox:
            yield 0.0  # Envelopes leave only at a pause, and peers must not wait for the work that follows.
        heard: dict[int, tuple[np.ndarray, ...]] = {}
        while True:
            heard.update((each.source, each.arrays) for each in self.take(phase, number))
            if len(heard) >= len(sources):
                return heard
            yield None


class Activity(NamedTuple):
    """What a command does on a shard. The simulator sets its price by this."""

    name: str  # Of the schedule whose updates it makes, or else of the command.
    messages: int | None = None  # If given, it is priced by these and not by its updates.
    in_series: bool = False  # A real driver asks for many of these in one call.


class Shard:
    """A subclass is built from its `part` of the model, which travels to the shard's process once."""

    def __init__(self, index: int, part: Any) -> None:
        self.index = index
        self.mail = Mailbox(index, -1)
        self.result: Any = None
        self.work = 0.0  # Of the last step.
        self._job: Steps[Any] | None = None
        self._asleep = False
        self._early: list[Envelope] = []

    def set_tables(self, mail: Mailbox, groups: Any) -> None:
        """Take the `groups` of a part that differs from this shard's only in the numbers of its tables."""
        raise NotImplementedError

    def activity(self, command: Command) -> Activity | None:
        """None leaves the simulator to charge all work alike."""
        return None

    @property
    def done(self) -> bool:
        return self._job is None

    @property
    def ready(self) -> bool:
        return self._job is not None and not self._asleep

    def start(self, run: int, command: Command) -> None:
        """Begin a command, abandoning any that is unfinished."""
        self.mail = Mailbox(self.index, run, inbox=[each for each in self._early if each.run == run])
        self._early = [each for each in self._early if each.run > run]
        self._job, self._asleep, self.result = self._perform(command), False, None

    def abandon(self) -> None:
        """Drop an unfinished command. Left to the collector, it would hold the arrays, and could swallow a Ctrl-C."""
        self._job = None

    def receive(self, envelope: Envelope) -> None:
        if envelope.run > self.mail.run:
            self._early.append(envelope)  # A peer heard of the next command first.
        elif envelope.run == self.mail.run:
            self.mail.inbox.append(envelope)
            self._asleep = False

    def interrupt(self) -> None:
        """Ask the command to end as soon as it can."""
        self.mail.interrupted, self._asleep = True, False

    def step(self) -> list[Envelope]:
        """Do a bounded amount of work, and return what is to be sent."""
        assert self._job is not None
        try:
            work = next(self._job)
        except StopIteration as stop:
            self._job, self.result, work = None, stop.value, 0.0
        self._asleep, self.work = work is None, work or 0.0
        outgoing, self.mail.outbox = self.mail.outbox, []
        return outgoing

    def call(self, command: Command) -> Any:
        """Return a command's result, or its steps. Between two others, a host may call one that has no steps."""
        function = command.function
        if "." in function.__qualname__:
            function = getattr(type(self), function.__name__)
        return function(self, self.mail, *command.arguments)

    def _perform(self, command: Command) -> Steps[Any]:
        results = []
        for each in (*command.before, command):
            result = self.call(each)
            results.append((yield from result) if isinstance(result, GeneratorType) else result)
            self.mail.turn += "+"
        return results if command.before else results[0]


def at_once(steps: Steps[Result]) -> Result:
    """Run steps that wait for no envelope, without pausing."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


class ResumableShard(Shard):
    """A shard whose whole state is one array of messages, which snapshots save and restore."""

    def identify(self, mail: Mailbox) -> tuple[int, int]:
        """Return how many numbers `read_messages` has, and a checksum of what they belong to."""
        raise NotImplementedError

    def read_messages(self, mail: Mailbox, offset: int, length: int) -> Floats:
        """Return a copy of some of the messages, and leave the run the same to the last bit."""
        raise NotImplementedError

    def write_messages(self, mail: Mailbox, offset: int, values: Floats) -> None:
        """Undo `read_messages`. Call `resume` when all are in."""
        raise NotImplementedError

    def migrate(self, mail: Mailbox, version: int) -> None:
        """Convert the messages just written, which came from a checkpoint of an earlier format."""

    def resume(self, mail: Mailbox) -> Steps[None]:
        """Recompute all that follows from the messages."""
        raise NotImplementedError
