"""How much a member that relies on colour counts, beside those that do not.

With few slides, colour may only tell it which slide a tile is from. Validation tiles of other slides show that.
"""

from collections.abc import Sequence

import keras
import numpy as np

from histovote.arrays import Floats, evenly
from histovote.calibration.fit import fit_temperature
from histovote.model.fusion import floored_log, softmax
from histovote_train.fitting.loop import forward
from histovote_train.run import Run

_VOICES = (0, 0.5, 1, 2)
"""Any louder, and the temperature that suits the lab's own tiles would leave every class plausible on others."""

_MOST_TILES, _STEP = 2048, 256


def choose_voice(run: Run, name: str, network: keras.Model, others: Sequence[keras.Model]) -> float:
    """The factor on `network`'s logits at which the calibrated product has the least validation loss."""
    if not others:
        return 1
    chosen = evenly(len(run.validation), _MOST_TILES)
    labels = run.validation.labels[chosen]

    def answers(member: keras.Model) -> Floats:
        batches = (run.validation.inputs[chosen[start : start + _STEP]] for start in range(0, len(chosen), _STEP))
        return np.concatenate([logits for batch in batches for logits in forward(member, batch, name)])

    own, *rest = map(answers, (network, *others))

    def loss(voice: float) -> float:
        logits: Floats = np.sum(rest, axis=0) + np.float32(voice) * own
        calibrated = softmax(logits / np.float32(fit_temperature(logits, labels)))
        return -float(floored_log(calibrated)[np.arange(len(labels)), labels].mean())

    voice = min(_VOICES, key=loss)
    run.notes.append(
        f"On colours like the training tiles', {name} has a weight of {voice:g}, which suits the validation tiles best."
        if voice
        else f"{name} did not help on the validation tiles, so it always abstains. Leaving it out would save time."
    )
    return voice
