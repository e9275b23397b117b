"""Optimizers and their learning rates. A rate follows from the step or the history, so a resumed run keeps it."""

import math

import keras
from keras.optimizers import schedules

from histovote_train.config.settings import MemberSettings
from histovote_train.fitting.checkpoint import History

_WARM_UP_SHARE = 0.08
_STEP_EPOCHS, _STEP_FACTOR = 10, 0.75
_PLATEAU_EPOCHS, _PLATEAU_FACTOR, _PLATEAU_FLOOR = 3, 0.3, 1e-6
_LEAST_BATCH = 8
"""Batch norm needs about this many."""


def shrink_batch(settings: MemberSettings, examples: int) -> MemberSettings:
    """The batch size and rate for so many examples. A few large steps would wreck pretrained features."""
    size = max(examples // settings.least_steps, _LEAST_BATCH)
    if settings.least_steps == 1 or size >= settings.batch_size:
        return settings
    return settings.model_copy(update={"batch_size": size, "rate": settings.rate * size / settings.batch_size})


def make_optimizer(settings: MemberSettings, steps: int) -> keras.optimizers.Optimizer:
    """`steps` is the length of an epoch."""
    rate: float | schedules.LearningRateSchedule = settings.rate
    if settings.schedule == "cosine":
        warm_up = math.ceil(_WARM_UP_SHARE * steps * settings.epochs)
        rest = max(1, steps * settings.epochs - warm_up)
        rate = schedules.CosineDecay(settings.rate / 25, rest, warmup_target=settings.rate, warmup_steps=warm_up)
    elif settings.schedule == "steps":
        rate = schedules.ExponentialDecay(settings.rate, _STEP_EPOCHS * steps, _STEP_FACTOR, staircase=True)
    shared = {"weight_decay": settings.weight_decay, "use_ema": settings.average > 0, "ema_momentum": settings.average}
    if settings.optimizer == "sgd":
        optimizer = keras.optimizers.SGD(rate, momentum=0.9, **shared)
    else:
        optimizer = keras.optimizers.AdamW(rate, **shared)
    optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    return optimizer


def plateau_rate(rate: float, history: History) -> float:
    """The next epoch's rate: cut each time that the validation loss has stalled."""
    best, stalled = math.inf, 0
    for epoch in history:
        best, stalled = (epoch["val_loss"], 0) if epoch["val_loss"] < best else (best, stalled + 1)
        if stalled == _PLATEAU_EPOCHS:
            rate, stalled = max(rate * _PLATEAU_FACTOR, min(rate, _PLATEAU_FLOOR)), 0
    return rate
