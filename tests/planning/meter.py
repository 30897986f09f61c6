import importlib
import sys
from pathlib import Path


def accuracy():
    """The benchmark that measures real peaks. Ranks import it too, and do not have its folder on their path."""
    sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
    try:
        return importlib.import_module("plan_accuracy")
    finally:
        sys.path.pop()
