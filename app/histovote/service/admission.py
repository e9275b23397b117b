"""The bounds on what the service takes on: bytes of uploads, and tiles of work."""

import threading
from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager

from histovote.service.errors import HttpError

MAX_WINDOWS = 50_000
MAX_REGION_PIXELS = 1_000_000_000
"""These two bound one request, which could otherwise ask for hours of work with a few small files."""

_SHARES = 16
_TILE_PIXELS = 150 * 150
"""For guessing the work in a body from its length, and in an image from its header."""

Parts = MutableSequence[int] | memoryview
"""How much the requests of each worker hold."""


class Budget:
    """An amount that requests share."""

    def __init__(self, limit: int, parts: Parts, place: int) -> None:
        self.limit = limit
        self.share = max(1, limit // _SHARES)
        self._parts = parts
        self._place = place

    @property
    def used(self) -> int:
        return sum(self._parts)

    def add(self, amount: int) -> None:
        self._parts[self._place] += amount

    def check(self, amount: int, held: int = 0) -> None:
        """Refuse an amount unless as much again, up to a share, stays free: large requests leave room for small."""
        others = self.used - held
        if others and others + amount + min(amount, self.share) > self.limit:
            raise HttpError(503, "overloaded", "The service is at its limit. Try again shortly.")

    def grow(self, held: int, amount: int) -> int:
        """Raise a request's holding to `amount`, if that is more, and return it."""
        if amount <= held:
            return held
        self.check(amount, held)
        self.add(amount - held)
        return amount


class Admission:
    def __init__(
        self, max_bytes: int, max_tiles: int, parts: tuple[Parts, Parts] | None = None, place: int = 0
    ) -> None:
        """With several workers, `parts` has the bytes and the tiles that each holds, and `place` is this one's."""
        byte_parts, tile_parts = parts or ([0], [0])
        self.bytes = Budget(max_bytes, byte_parts, place)
        self.tiles = Budget(max_tiles, tile_parts, place)
        self.max_request_bytes = max_bytes - 2 * self.bytes.share
        """The most that one request is charged, so that a body larger than the queue doesn't shut out small ones."""
        self.lock = threading.Lock()

    @contextmanager
    def admit(self, length: int) -> Iterator["Reservation"]:
        """Refuse now a body that would not fit. Bytes are charged only as they arrive, so a stall holds none."""
        self.bytes.check(min(max(1, length), self.max_request_bytes))
        self.tiles.check(min(1 + length // (3 * _TILE_PIXELS), self.tiles.share))
        reservation = Reservation(self)
        try:
            yield reservation
        finally:
            reservation.release()


class Reservation:
    """What one request holds. Any thread may add to it, which raises the refusal if there is no room."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._bytes = 0
        self._tiles = 0
        self._images = 0
        self._windows = 0
        self._pixels = 0

    def add_bytes(self, size: int) -> None:
        with self._admission.lock:
            self._bytes = self._admission.bytes.grow(
                self._bytes, min(self._bytes + size, self._admission.max_request_bytes)
            )

    def add_images(self, count: int) -> None:
        """Charge a tile for each."""
        self._images += count
        self._hold_tiles(0)

    def add_windows(self, count: int) -> None:
        """Charge for an image's windows beyond its first."""
        with self._admission.lock:
            self._windows += count
        if self._windows > MAX_WINDOWS:
            raise _too_much(f"{MAX_WINDOWS:,} windows")
        self._hold_tiles(0)

    def expect_pixels(self, pixels: int) -> None:
        """Hold a place for a large image that has yet to be decoded, so that any refusal comes before that work."""
        with self._admission.lock:
            pixels = self._pixels = self._pixels + pixels
        if pixels > MAX_REGION_PIXELS:
            raise _too_much(f"{MAX_REGION_PIXELS // 10**6:,} megapixels")
        self._hold_tiles(pixels // _TILE_PIXELS)

    def release(self) -> None:
        with self._admission.lock:
            self._admission.bytes.add(-self._bytes)
            self._admission.tiles.add(-self._tiles)

    def _hold_tiles(self, expected: int) -> None:
        # Requests take turns, so the size of one beyond its share delays no other.
        with self._admission.lock:
            budget = self._admission.tiles
            self._tiles = budget.grow(self._tiles, min(self._images + self._windows + expected, budget.share))


def _too_much(limit: str) -> HttpError:
    return HttpError(413, "too_much_work", f"The images come to over {limit}. Send fewer in each request.")
