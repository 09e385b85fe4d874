"""What a study varies: the schedules, their own parameters, and those of the model."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from raybp.display import printable
from raybp.errors import InputError, RaybpError, TooLargeError, UnknownNameError, suggest
from raybp.schedules import LOOPY_SCHEDULES, TREE_SCHEDULES, find_schedule, import_class, name_of
from raybp.study.records import ADAPTIVE, Values, with_values

MAX_RUNS = 100_000
DEFAULT_SCHEDULES = (*LOOPY_SCHEDULES, ADAPTIVE)
_LONGEST_LABEL = 60


class Entrant(NamedTuple):
    schedule: Any  # None stands for the adaptive default.
    parameters: Values = ()


def values_of(name: str, given: Any) -> list[Any]:
    """Return one value or several as a list."""
    if isinstance(given, range) and len(given) > MAX_RUNS:
        raise TooLargeError(f"{len(given):,} {name} are past the limit of {MAX_RUNS:,} runs.")
    values = given.tolist() if isinstance(given, np.ndarray) else given
    values = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not values:
        raise InputError(f"A study needs at least one value of {name}.")
    return values


def variants_of(model: Any, sweep: Any) -> list[Values]:
    """Return every combination of the model's parameters."""
    swept = _swept("sweep", sweep)
    if swept and not callable(model):
        raise InputError("To sweep a model's parameters, pass a function such as raybp.generate.ising.")
    if "seed" in swept:
        raise InputError("The seed is swept by seeds=, not by sweep=.")
    if swept:
        try:
            inspect.signature(model).bind(seed=0, **swept)
        except TypeError as error:
            raise InputError(
                f"The model's function must take seed, {', '.join(swept)} by name, and need no more: {error}."
            ) from None
    return _combinations(swept)


def entrants_of(given: Any, parameters: Any) -> dict[str, Entrant]:
    """Return the schedules by distinct labels, each plug-in once for each combination of its parameters."""
    entries = values_of("schedules", given.items() if isinstance(given, Mapping) else given)
    if not isinstance(given, Mapping):
        groups = (
            DEFAULT_SCHEDULES if isinstance(each, str) and each == "all" else [each] for each in entries
        )
        entries = [each for group in groups for each in group]
        repeated = {i for i, each in enumerate(entries) if isinstance(each, str) and each in entries[:i]}
        entries = [(None, each) for i, each in enumerate(entries) if i not in repeated]
    swept, offered = _swept("parameters", parameters), set[str]()
    found: dict[str, Entrant] = {}
    for label, each in entries:
        if isinstance(each, str) and each in TREE_SCHEDULES:
            raise InputError(f"{each} is an exact pass over a tree. A study compares loopy schedules.")
        if isinstance(each, str) and each not in DEFAULT_SCHEDULES:
            each = import_class(each)
        own: dict[str, list[Any]] = {}
        for name in inspect.signature(each).parameters if swept and isinstance(each, type) else ():
            keys = name, f"{each.__name__}.{name}"
            offered.update(keys)
            own.update((name, swept[key]) for key in keys if key in swept)
        for values in _combinations(own):
            schedule = None if each is None or each == ADAPTIVE else find_schedule(_made(each, values))
            usual = ADAPTIVE if schedule is None else name_of(schedule)
            name = with_values(printable(usual if label is None else label, _LONGEST_LABEL), values)
            labels = (name, *(f"{name} ({number})" for number in range(2, len(found) + 2)))
            found[next(label for label in labels if label not in found)] = Entrant(schedule, values)
    for name in sorted(swept.keys() - offered):
        hint = suggest(name, sorted(offered)) if offered else "Give a plug-in as a class or as file.py:Class."
        raise UnknownNameError(f"No schedule of this study takes a parameter {name!r}. {hint}")
    return found


def _made(kind: Callable[..., Any], values: Values) -> Any:
    try:
        return kind(**dict(values)) if values else kind
    except RaybpError:
        raise
    except Exception as error:  # A user's constructor may raise anything.
        shown = with_values(kind.__name__, values)
        raise InputError(f"The schedule {shown} cannot be made: {type(error).__name__}: {error}") from error


def _swept(option: str, given: Any) -> dict[str, list[Any]]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError(f"{option} must map names to their values, as in {{'size': [10, 20]}}.")
    swept = {}
    for name, several in given.items():
        values = [each.item() if isinstance(each, np.generic) else each for each in values_of(name, several)]
        for value in values:
            if not (value is None or isinstance(value, str | Real)) or value != value:
                raise InputError(f"A value of {name} must be a number, text or None, not {value!r:.60}.")
        swept[name] = list(dict.fromkeys(values))
    return swept


def _combinations(swept: Mapping[str, list[Any]]) -> list[Values]:
    if (count := math.prod(map(len, swept.values()))) > MAX_RUNS:
        raise TooLargeError(f"{count:,} combinations of values are past the limit of {MAX_RUNS:,} runs.")
    return [tuple(zip(swept, values, strict=True)) for values in itertools.product(*swept.values())]
