"""Users' schedules, sound and faulty, for the tests of the protocol and of studies."""

import numpy as np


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
