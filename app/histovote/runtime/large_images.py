"""Limits on how many large images are held decoded at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from histovote.runtime.threads import cpu_budget

SMALL_PIXELS = 1024 * 1024
"""The largest image that is decoded as part of a batch. Any other waits its turn here."""

MEDIUM_PIXELS = 8_000_000
"""Up to this, a few images are held at once, and beyond it one. So a snapshot never waits for a region."""

Image = TypeVar("Image")


class LargeImages(Generic[Image]):
    """Those that wait and those that are held, in two size classes. Callers take turns. It needs the caller's lock."""

    def __init__(self) -> None:
        self._limits = max(2, min(cpu_budget(), 6)), 1
        self._waiting: list[dict[object, deque[Image]]] = [{}, {}]
        self._held: list[set[Image]] = [set(), set()]

    @property
    def held(self) -> set[Image]:
        return self._held[0] | self._held[1]

    def add(self, caller: object, image: Image, pixels: int) -> None:
        self._waiting[pixels > MEDIUM_PIXELS].setdefault(caller, deque()).append(image)

    def admit(self) -> Iterator[Image]:
        """The waiting images that there is now room for. They count as held until they are released."""
        for waiting, held, limit in zip(self._waiting, self._held, self._limits, strict=True):
            while waiting and len(held) < limit:
                caller = next(iter(waiting))
                images = waiting.pop(caller)
                held.add(image := images.popleft())
                if images:
                    waiting[caller] = images
                yield image

    def release(self, images: Iterable[Image]) -> None:
        for held in self._held:
            if held:
                held.difference_update(images)

    def drop_waiting(self, caller: object, unwanted: Callable[[Image], bool]) -> None:
        for waiting in self._waiting:
            if kept := deque(image for image in waiting.pop(caller, ()) if not unwanted(image)):
                waiting[caller] = kept
