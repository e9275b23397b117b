"""What a worker is started with, and the numbers that every process can read."""

import mmap
from dataclasses import dataclass

from histovote.service.admission import Admission
from histovote.service.settings import MB, Settings

_ROWS = 4
_NUMBER_BYTES = 8


@dataclass(frozen=True)
class Setup:
    """All but the first three are inherited file descriptors."""

    settings: Settings
    workers: int
    place: int
    """Which of the workers this is, from 0."""
    counters: int
    connections: int
    """The socket on which clients' connections arrive."""
    links: list[tuple[int, int]]


class Counters:
    """Rows of integers in shared memory, with a place for each worker. Each has one writer, so none needs a lock."""

    def __init__(self, memory: int, workers: int) -> None:
        numbers = memoryview(mmap.mmap(memory, 0)).cast("q")
        rows = [numbers[row * workers : (row + 1) * workers] for row in range(_ROWS)]
        self.queue_bytes, self.queue_tiles, self.closed_connections, self.latest_update = rows

    @staticmethod
    def size(workers: int) -> int:
        return _ROWS * workers * _NUMBER_BYTES

    def admission(self, settings: Settings, place: int) -> Admission:
        """Limits that hold for all workers together."""
        return Admission(settings.queue_mb * MB, settings.queue_tiles, (self.queue_bytes, self.queue_tiles), place)

    def clear(self, place: int) -> None:
        """Free what a worker held when it ended."""
        self.queue_bytes[place] = self.queue_tiles[place] = self.closed_connections[place] = 0
