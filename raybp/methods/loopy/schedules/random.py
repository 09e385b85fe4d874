"""Every message once a round, in a new random order."""

import numpy as np

from raybp.methods.loopy.messages import Messages


class Random:
    def select(self, messages: Messages) -> np.ndarray:
        return messages.random.permutation(messages.count)
