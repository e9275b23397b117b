"""The bounds on what the service takes on: bytes of uploads, and tiles of work."""

import threading
from typing import Self

from histovote.service.errors import HttpError

MAX_WINDOWS = 50_000
MAX_REGION_PIXELS = 1_000_000_000
"""These two bound one request, which could otherwise ask for hours of work with a few small files."""

_SHARES = 16
_TILE_PIXELS = 150 * 150
"""For guessing the work in a body from its length, and in an image from its header."""


class Budget:
    """An amount that requests share."""

    def __init__(self, limit: int) -> None:
        self.limit, self.share = limit, max(1, limit // _SHARES)
        self.parts: list[int] | memoryview = [0]
        self.place = 0
        """With workers, each process has its place among `parts`. Only it writes there, so they share no lock."""

    @property
    def used(self) -> int:
        return sum(self.parts)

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
        self.parts[self.place] += amount - held
        return amount


class Admission:
    def __init__(self, max_bytes: int, max_tiles: int) -> None:
        self.bytes, self.tiles = Budget(max_bytes), Budget(max_tiles)
        self.max_request_bytes = max_bytes - 2 * self.bytes.share
        """The most that one request is charged, so that a body larger than the queue doesn't shut out small ones."""
        self.lock = threading.Lock()


class Reservation:
    """What one request holds, for the block. Any thread may add to it, which raises the refusal if there is no room."""

    def __init__(self, admission: Admission, length: int) -> None:
        """Refuse now a body that would not fit. Bytes are charged only as they arrive, so a stall holds none."""
        admission.bytes.check(min(max(1, length), admission.max_request_bytes))
        admission.tiles.check(min(1 + length // (3 * _TILE_PIXELS), admission.tiles.share))
        self._admission = admission
        self._bytes = self._tiles = self._images = self._windows = self._pixels = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._admission.lock:
            for budget, held in ((self._admission.bytes, self._bytes), (self._admission.tiles, self._tiles)):
                budget.parts[budget.place] -= held

    def add_bytes(self, size: int) -> None:
        with (admission := self._admission).lock:
            self._bytes = admission.bytes.grow(self._bytes, min(self._bytes + size, admission.max_request_bytes))

    def add_work(self, images: int = 0, windows: int = 0, pixels: int = 0) -> None:
        """`windows` are an image's beyond its first. `pixels` are a large image's, to refuse it before its decoding."""
        with self._admission.lock:
            self._images += images
            self._windows += windows
            self._pixels += pixels
            if self._windows > MAX_WINDOWS:
                raise _too_much(f"{MAX_WINDOWS:,} windows")
            if self._pixels > MAX_REGION_PIXELS:
                raise _too_much(f"{MAX_REGION_PIXELS // 10**6:,} megapixels")
            tiles = self._images + self._windows + (self._pixels // _TILE_PIXELS if pixels else 0)
            # Requests take turns, so the size of one beyond its share delays no other.
            self._tiles = self._admission.tiles.grow(self._tiles, min(tiles, self._admission.tiles.share))


def _too_much(limit: str) -> HttpError:
    return HttpError(413, "too_much_work", f"The images come to over {limit}. Send fewer in each request.")
