"""Objects travel between processes by value: multiprocessing would share tensors, which then die with their rank."""

import importlib
import pickle
from typing import Any


def dumps(value: Any, description: str) -> bytes:
    try:
        pickler, advice = importlib.import_module("cloudpickle"), ""
    except ImportError:
        pickler = pickle
        advice = " Define functions and classes at the top level of a module, or `pip install cloudpickle`."
    try:
        return pickler.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"Cannot send {description} to another process: {error}.{advice}") from error
