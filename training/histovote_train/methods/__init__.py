"""A method is a module here whose `train(run)` gives the networks to publish, by member name, cheapest first."""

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
