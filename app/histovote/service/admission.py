"""The bounds on what the service takes on: bytes of uploads, and tiles of work."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from histovote.service.refusals import Refusal

SHARES = 16
"""A request counts as at most one such share of the tiles: jobs take turns, so its size beyond that delays no one."""

_TILE_PIXELS = 150 * 150
"""For guessing the work in a body from its length, and in an image from its header."""


class Budget:
    """An amount that requests share. Any thread may use it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.share = max(1, limit // SHARES)
        self.used = 0
        self._lock = threading.Lock()

    def check(self, amount: int, held: int = 0) -> None:
        """Refuse an amount unless as much again, up to a share, stays free: large requests leave room for small."""
        others = self.used - held
        if others and others + amount + min(amount, self.share) > self.limit:
            raise Refusal(503, "overloaded", "The service is at its limit. Try again shortly.")

    def exchange(self, held: int, amount: int) -> int:
        with self._lock:
            if amount > held:
                self.check(amount, held)
            self.used += amount - held
        return amount


class Ticket:
    """What one request holds. Growing it raises the 503."""

    def __init__(self, admission: "Admission") -> None:
        self._admission = admission
        self._bytes = 0
        self._tiles = 0
        self._known = 0

    def add_bytes(self, size: int) -> None:
        self._bytes = self._admission.bytes.exchange(self._bytes, self._bytes + size)

    def add_tiles(self, count: int) -> None:
        self._known += count
        self._hold_tiles(self._known)

    def expect_pixels(self, pixels: int) -> None:
        """Hold a place for an image that has yet to be decoded, so that it is not refused after that work is done."""
        self._hold_tiles(self._known + pixels // _TILE_PIXELS)

    def _hold_tiles(self, count: int) -> None:
        budget = self._admission.tiles
        self._tiles = budget.exchange(self._tiles, max(self._tiles, min(count, budget.share)))

    def release(self) -> None:
        self._bytes = self._admission.bytes.exchange(self._bytes, 0)
        self._tiles = self._admission.tiles.exchange(self._tiles, 0)


class Admission:
    def __init__(self, max_bytes: int, max_tiles: int) -> None:
        self.bytes = Budget(max_bytes)
        self.tiles = Budget(max_tiles)

    @contextmanager
    def admit(self, length: int) -> Iterator[Ticket]:
        """Refuse now a body that would not fit. Bytes are charged only as they arrive, so a stall holds none."""
        self.bytes.check(max(1, length))
        self.tiles.check(min(1 + length // (3 * _TILE_PIXELS), self.tiles.share))
        ticket = Ticket(self)
        try:
            yield ticket
        finally:
            ticket.release()
