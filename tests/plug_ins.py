"""Users' schedules, sound and faulty, for the tests of the protocol and of studies."""

import numpy as np

import raybp


class Backwards:
    def select(self, messages):
        return range(messages.count - 1, -1, -1)


class Returns:
    def __init__(self, selection):
        self.selection = selection

    def select(self, messages):
        return self.selection(messages)


class Divides:
    def select(self, messages):
        return self.share(messages.count)

    def share(self, count):
        return count // 0


class Lazy:
    """Never looks at the second half of the messages."""

    def select(self, messages):
        return np.flatnonzero(messages.residuals()[: messages.count // 2] >= messages.tolerance)


class Flood:
    parallel = True

    def select(self, messages):
        return np.arange(messages.count)


class Decay:
    @staticmethod
    def priority(residual, sent):
        return residual / (1 + sent)


class InStep:
    asynchronous = True

    def __init__(self, bound, skips):
        self.bound, self.skips = bound, skips

    def select(self, messages):
        if any(messages.clock - clock > self.bound for clock in messages.peer_clocks.values()):
            return raybp.WAIT
        return np.flatnonzero(messages.residuals() >= messages.tolerance * self.skips)
