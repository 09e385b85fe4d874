"""Chooses the couplings: those of the block model, unless others predict hidden labels plainly better.

The block model is the most precise where it holds. Where it does not, EM may use the states to explain something
else, such as communities, and short loops make its couplings too strong.
"""

from collections.abc import Callable
from functools import partial
from typing import cast

from raybp.arrays import Floats
from raybp.learning.couplings.block_model import lifts, with_shares
from raybp.learning.couplings.graph import Logs, Tally
from raybp.learning.couplings.validation import Freedom, Trial, Validation, adjusted

_BY_DEGREE = 0.2  # Beyond about this the probabilities suffer, since no prior offsets what degrees add.
_CAUTIONS = 0.0, 0.15, 0.4, 0.8
_WEAKER = 0.8, 0.55, 0.3
# Adjusting gains a few nats by chance, on the very labels that judge it. That must not oust a model that holds.
_MARGIN, _MARGIN_OVER_BLOCK_MODEL = 2.0, 10.0
_DECISIVE = 30.0  # A few more labels would not win back so many.
_LIKENESS = Freedom(strength=0.0, likeness=1.0, states=0.0, entries=0.0)
_WIDENING = Freedom(0.2, 0.1, 0.03, 0.03), Freedom(0.5, 0.3, 0.3, 0.3)


def refined(validation: Validation, logs: Logs) -> Trial | None:
    """Go on from couplings that were chosen with fewer labels."""
    start = validation.attempt(logs)
    return start and adjusted(validation, start, _WIDENING[-1], _MARGIN)


Recipe = Callable[[Tally], Logs]  # One way from the block model's counts to couplings.


def renewed(validation: Validation, logs: Logs, newer: Logs) -> Trial | None:
    """Return couplings from more labels, unless those from fewer are plainly better."""
    old = validation.attempt(logs)
    new = validation.attempt(newer, old)
    return old if new is None or (old and old.beats(new)) else new


class Selection:
    """path: the tallies of some of EM's iterations. fields: default priors to set, if they plainly help."""

    def __init__(
        self, validation: Validation, path: list[Tally], fields: list[Floats], pseudocount: float
    ) -> None:
        self._validation, graph = validation, validation.graph
        usual = partial(lifts, graph, pseudocount=pseudocount, by_degree=_BY_DEGREE)
        self._tally, self._recipe, preferred = path[-1], cast(Recipe, usual), usual(path[-1])

        def spread(caution: float, tally: Tally) -> Logs:
            return with_shares(graph, tally, usual(tally), caution)

        alone = validation.attempt(graph.ones)
        assert alone is not None
        plain = adjusted(validation, alone, _LIKENESS, _MARGIN)  # One number for each coupling.
        self._first = validation.attempt(preferred)
        if any(new is not old for new, old in zip(fields, graph.fields, strict=True)):
            before, graph.fields = graph.fields, fields
            trial = validation.attempt(preferred, self._first)
            # These are the fields of types without labels, which `plain` does not join to the others.
            if trial and trial.beats(self._first or plain, _MARGIN_OVER_BLOCK_MODEL):
                self._first = trial
            else:
                graph.fields = before
        self.chosen: list[Trial] = [self._first] if self._first else []  # Each replaced the one before.
        for by_type in (False, True):
            self._try_recipe(partial(lifts, graph, pseudocount=pseudocount, by_type=by_type))
        for caution in _CAUTIONS:
            if not self._try_recipe(partial(spread, caution)) and self._has_beaten(plain):
                break
        block_model = self.chosen[-1] if self.chosen else None
        for tally in path[:-1]:
            self._try(lifts(graph, tally, pseudocount, by_type=True))
        if any(each.any() for each in graph.given):
            self._try(graph.given)
        strongest = self.chosen[-1].logs if self.chosen else preferred
        for power in _WEAKER:
            if not self._try([power * each for each in strongest]) and self.chosen:
                break
        self._consider(plain)
        for freedom in _WIDENING:
            margin = _MARGIN_OVER_BLOCK_MODEL if self.chosen[-1] is block_model else _MARGIN
            if (trial := adjusted(validation, self.chosen[-1], freedom, margin)) is not self.chosen[-1]:
                self.chosen.append(trial)
        self.is_the_block_models = self.chosen[-1] is block_model
        # Short of a plain win, more labels might well choose otherwise.
        self.recipe = self._recipe if self.is_the_block_models and self.chosen[-1].beats(plain) else None
        self.is_far_from_it = self.chosen[-1].beats(block_model, _DECISIVE)

    def drop_field_if_spare(self, node_type: int, surprise: float) -> None:
        """Leave a default prior out after all, if the edges make up for it. surprise: what it is worth without them."""
        graph, best, before = self._validation.graph, self.chosen[-1], self._validation.graph.fields
        graph.fields = [graph.no_fields[at] if at == node_type else each for at, each in enumerate(before)]
        trial = self._validation.attempt(best.logs, best)
        if not trial or trial.loss - best.loss > min(surprise / 2, _MARGIN_OVER_BLOCK_MODEL):
            graph.fields = before

    def _has_beaten(self, other: Trial) -> bool:
        return bool(self.chosen) and self.chosen[-1].loss <= other.loss

    def _try_recipe(self, recipe: Recipe) -> bool:
        count, is_best = len(self.chosen), self._try(recipe(self._tally))
        if len(self.chosen) > count:
            self._recipe = recipe
        return is_best

    def _try(self, logs: Logs) -> bool:
        return self._consider(self._validation.attempt(logs, self.chosen[-1] if self.chosen else None))

    def _consider(self, trial: Trial | None) -> bool:
        """Choose a trial that is the best so far, and beats the first. Return whether it is the best."""
        if trial is None or (self.chosen and trial.loss >= self.chosen[-1].loss):
            return False
        if trial.beats(self._first):
            self.chosen[:] = [*(each._replace(ends={}) for each in self.chosen), trial]
        return True
