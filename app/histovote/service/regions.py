"""Decoding images that are larger than a tile: a few at a time, and away from the batches."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

from histovote.errors import InputError
from histovote.imaging.decode import MAX_PIXELS, Picture, peek_size, read_image
from histovote.service.admission import Reservation

_LANES = ((8_000_000, 2), (MAX_PIXELS, 1))
"""The most pixels of an image in each lane, and how many it holds at once. A snapshot never waits for a region."""


class Regions:
    def __init__(self) -> None:
        # Each lane has its own threads, which stay taken if a client leaves while its image is being decoded.
        self._lanes = [
            (pixels, asyncio.Semaphore(width), ThreadPoolExecutor(width, "histovote-region"))
            for pixels, width in _LANES
        ]

    @asynccontextmanager
    async def decode(self, data: bytes, reservation: Reservation) -> AsyncIterator[Picture]:
        """Wait for room, and keep it for the block. Raises InputError, or the 503 if the queue is full."""
        size = await asyncio.to_thread(count_pixels, [data])
        reservation.expect_pixels(size)
        room, threads = next((room, threads) for pixels, room, threads in self._lanes if size <= pixels)
        async with room:
            yield await asyncio.get_running_loop().run_in_executor(threads, read_image, data)


def count_pixels(files: Iterable[bytes]) -> int:
    """From their headers. A file that its header condemns counts for nothing, since it will never be decoded."""
    total = 0
    for data in files:
        with suppress(InputError):
            height, width = peek_size(data)
            total += height * width
    return total
