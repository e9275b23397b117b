"""Tells the user how far training is: a bar on a terminal, and a line for each epoch."""

import sys
import time
from collections.abc import Iterator
from typing import Any

import keras
from tqdm import tqdm


def say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


def track(steps: range, name: str) -> Iterator[int]:
    yield from tqdm(steps, desc=name, unit="batch", leave=False, disable=None)


class Progress(keras.callbacks.Callback):  # type: ignore[misc]
    # Lets Keras queue the next step without waiting for this one's figures.
    async_safe = True

    def __init__(self, name: str, steps: int, epochs: int, first_epoch: int) -> None:
        super().__init__()
        self.name, self.epochs = name, epochs
        self.bar = tqdm(
            desc=name, total=steps * epochs, initial=steps * first_epoch, unit="step", leave=False, disable=None
        )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.started = time.monotonic()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.bar.update()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        left = tqdm.format_interval((time.monotonic() - self.started) * (self.epochs - epoch - 1))
        say(
            f"{self.name}: epoch {epoch + 1}/{self.epochs}, loss {logs['loss']:.3f}, "
            f"validation loss {logs['val_loss']:.3f} and accuracy {logs['val_accuracy']:.1%}, {left} left"
        )

    def on_train_end(self, logs: Any = None) -> None:
        self.bar.close()
