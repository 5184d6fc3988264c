"""Which accesses of different blocks are ordered, by release and acquire."""

from collections import defaultdict

import numpy as np


class Ordering:
    """Every release gets a bit. A block knows the releases that it has acquired, and its own.

    A block's epoch is the number of releases that it has made. An access is ordered before another
    block's once that block knows the release that ended the access's epoch.
    """

    def __init__(self) -> None:
        self._releases: dict[int, list[int]] = defaultdict(list)
        self._known: dict[int, int] = defaultdict(int)
        self._published: dict[int, int] = defaultdict(int)
        self._count = 0

    def epochs(self, blocks: np.ndarray) -> np.ndarray:
        counts = [len(self._releases.get(block, ())) for block in blocks.ravel().tolist()]
        return np.array(counts).reshape(blocks.shape)

    def synchronize(
        self, blocks: np.ndarray, addresses: np.ndarray, acquires: bool, releases: bool
    ) -> None:
        """Takes the lanes of one atomic op, in the order in which they happened."""
        touched: dict[int, set[int]] = defaultdict(set)
        for block, address in zip(blocks.tolist(), addresses.tolist(), strict=True):
            touched[block].add(address)
        for block, places in touched.items():
            known = self._known[block]
            if releases:
                self._releases[block].append(self._count)
                known |= 1 << self._count
                self._count += 1
            self._known[block] = known
            for address in places:
                if acquires:
                    self._known[block] |= self._published[address]
                if releases:
                    self._published[address] |= known

    def precedes(self, earlier_block: int, epoch: int, block: int) -> bool:
        releases = self._releases.get(earlier_block, ())
        return epoch < len(releases) and bool(self._known[block] >> releases[epoch] & 1)
