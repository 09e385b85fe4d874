"""The tables that were read last, so that looking up one name after another does not read them again."""

from collections.abc import Callable, Iterable
from typing import Any

_MOST_BYTES = 192 * 2**20


class RecentTables:
    """It is empty when copied to another process."""

    def __init__(self) -> None:
        self._tables: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentTables, ()

    def get(self, number: int, read: Callable[[int], Any]) -> Any:
        """A full cache gives up its newest table, since a scan of all would otherwise evict each before its turn."""
        if (table := self._tables.get(number)) is None:
            table, tables = read(number), dict(self._tables)
            while tables and table.nbytes + sum(each.nbytes for each in tables.values()) > _MOST_BYTES:
                tables.popitem()
            self._tables = tables | {number: table}
        return table

    def at_hand_first(self, numbers: Iterable[int]) -> list[int]:
        return sorted(numbers, key=lambda number: number not in self._tables)
