"""A worked plug-in schedule: update the tenth of the messages that would move furthest.

raybp marginals grid.uai --schedule scheduler/top_tenth.py:TopTenth --workers 2
"""

import numpy as np

import raybp


class TopTenth:
    asynchronous = True  # Shards need not wait for each other.

    def __init__(self, share: float = 0.1) -> None:
        self.share = share

    def select(self, messages: raybp.Messages) -> np.ndarray:
        residuals = messages.residuals()
        moving = np.flatnonzero(residuals >= messages.tolerance)
        largest_first = moving[np.argsort(-residuals[moving], kind="stable")]
        return largest_first[: int(self.share * moving.size) + 1]
