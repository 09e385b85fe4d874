"""Noisy-MAX for an effect whose states are listed strongest first, as in GeNIe."""

from collections.abc import Iterator

from raybp.arrays import Floats
from raybp.model.kind import Shape
from raybp.model.kinds.automaton import Arc
from raybp.model.kinds.noisy import NoisyMax


class NoisyMin(NoisyMax):
    """Each cause proposes a state of the effect, and so does a leak. The lowest state wins.

    tables, leak: as for NoisyMax, except that by default the leak proposes the last state.
    """

    def rows(self, shape: Shape) -> Floats:
        """Return the parameters of the NoisyMax whose effect has these states in reverse."""
        rows = super().rows(shape).reshape(-1, shape[-1])
        flipped = rows[:, ::-1].copy()
        if self.leak is None:
            flipped[-1] = rows[-1]
        return flipped.ravel()

    @classmethod
    def arcs(cls, shape: Shape, row: Floats) -> Iterator[list[Arc]]:
        *causes, effect = super().arcs(shape, row)
        yield from causes
        yield [(before, shape[-1] - 1 - state, after, weight) for before, state, after, weight in effect]

    @classmethod
    def log_messages(cls, parameters: Floats, log_cavities: list[Floats], maximise: bool) -> list[Floats]:
        flipped = [*log_cavities[:-1], log_cavities[-1][:, ::-1]]
        *causes, effect = super().log_messages(parameters, flipped, maximise)
        return [*causes, effect[:, ::-1]]
