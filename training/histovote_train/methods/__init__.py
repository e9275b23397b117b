"""A method is a module here whose `train(run)` gives the networks to publish, by member name, cheapest first.

Each goes from tiles in 0..255 to logits, and has a layer named `features`. One that ends in `add_head` gets class
maps. `run.options` checks the method's options, `run.fit` fits and resumes, and `run.baselines` and `run.notes` reach
the report. `finetune.py` is a short example.
"""

import importlib
import pkgutil
from collections.abc import Callable

import keras

from histovote.errors import UsageError
from histovote_train.run import Run

Method = Callable[[Run], dict[str, keras.Model]]


def find_method(name: str) -> Method:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    if name not in names:
        raise UsageError("bad_recipe", f"No method is called {name!r}. Use: {', '.join(names)}.")
    method: Method = importlib.import_module(f"{__name__}.{name}").train
    return method
