"""Residual propagation with weight decay (Knoll, Rath, Tschiatschek and Pernkopf, 2015).

A message that keeps oscillating would be chosen again and again. Each update lowers its priority, so others get a turn.
"""


class WeightDecay:
    def __init__(self, power: float = 1.0) -> None:
        self.power = power  # 1 is the published rule, and 0 is plain `residual`.

    def priority(self, residual: float, sent: int) -> float:
        return residual / (1 + sent) ** self.power
