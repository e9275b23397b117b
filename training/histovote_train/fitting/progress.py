"""Tells the user how far training is: a line for each epoch, and on a terminal the steps as well."""

import sys
import time
from typing import Any

import keras

from histovote.progress import Progress


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def terminal_progress() -> Progress:
    return Progress(quiet=not sys.stderr.isatty())


class EpochLog(keras.callbacks.Callback):  # type: ignore[misc]
    # Lets Keras queue the next step without waiting for this one's figures.
    async_safe = True

    def __init__(self, name: str, epochs: int, progress: Progress) -> None:
        super().__init__()
        self.name, self.epochs, self.progress = name, epochs, progress

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.started = time.monotonic()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.progress.advance()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        minutes, seconds = divmod(round((time.monotonic() - self.started) * (self.epochs - epoch - 1)), 60)
        self.progress.say(
            f"{self.name}: epoch {epoch + 1}/{self.epochs}, loss {logs['loss']:.3f}, validation loss "
            f"{logs['val_loss']:.3f} and accuracy {logs['val_accuracy']:.1%}, {minutes}:{seconds:02} left"
        )
