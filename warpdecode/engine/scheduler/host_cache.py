"""Which evicted page lies in which row of host memory."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import takewhile

Key = bytes | tuple[bytes, int]  # A page's key, or a snapshot's and the index of one of its pages.
_ROWS_PER_CHECK = 256


class HostCache:
    def __init__(self, num_rows: int = 0, may_grow: Callable[[], bool] = lambda: True) -> None:
        """It takes up new rows until it has `num_rows`, or until `may_grow` says no."""
        self.num_rows = num_rows
        self.row_of: OrderedDict[Key, int] = OrderedDict()  # In the order of eviction.
        self.stores: dict[int, int] = {}  # Each row that is still to be written, and its page.
        self._unused = takewhile(lambda row: row % _ROWS_PER_CHECK or may_grow(), range(num_rows))

    def store(self, key: Key, page: int) -> None:
        """A page that has come back from here needs no second copy, if its row has lasted."""
        if key not in self.row_of:
            if (row := next(self._unused, None)) is None:
                if not self.row_of:
                    return
                _, row = self.row_of.popitem(last=False)
            self.row_of[key], self.stores[row] = row, page
        self.row_of.move_to_end(key)

    def take_stores(self) -> dict[int, int]:
        stores, self.stores = self.stores, {}
        return stores

    def lend(self, keys: list[Key]) -> dict[Key, int]:
        """Return their rows, which no store can take until `give_back`."""
        return {key: self.row_of.pop(key) for key in keys}

    def give_back(self, rows: dict[Key, int]) -> None:
        """The device has these pages too, so they are the first to go."""
        self.row_of.update(rows)
        self.demote(rows)

    def demote(self, keys: Iterable[Key]) -> None:
        for key in filter(self.row_of.__contains__, keys):
            self.row_of.move_to_end(key, last=False)
