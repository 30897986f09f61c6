"""Checks that the installed torch and Lightning have the private names that we rely on.

A missing name never breaks the import. Only the feature that needs it is refused, when that feature is set up.
"""

from __future__ import annotations

import operator
import pkgutil
import sys
from typing import Any, NoReturn

import torch

from lightning_zero._version import __version__
from lightning_zero.errors import SetupError

OLDEST_TORCH = (2, 8)

_TESTED_VERSIONS = {
    "torch": "2.8 to 2.13",
    "pytorch_lightning": "2.6",
    "lightning": "2.6",
    "lightning_fabric": "2.6",
    "torchmetrics": "1.0 to 1.9",
}


class Feature:
    """A feature that users can ask for, and the private names that it needs.

    A name is written as for `pkgutil.resolve_name`: a module, a colon, and a dotted path inside that module.
    """

    def __init__(self, title: str) -> None:
        self.title = title
        self.names: list[str] = []

    def needs(self, name: str) -> Any:
        """Record the name and return its value. If it is missing, return a `Missing`, which raises when called."""
        self.names.append(name)
        try:
            return self.resolve(name)
        except SetupError as error:
            return Missing(str(error))

    def check(self) -> None:
        """Raise unless every recorded name exists."""
        for name in self.names:
            self.resolve(name)

    def resolve(self, name: str) -> Any:
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            dotted = name.replace(":", ".")
            raise self._refusal(dotted, package=dotted.partition(".")[0]) from error

    def attribute(self, owner: object, path: str, package: str) -> Any:
        """Look up a name that only instances have. `package` is the one that should have set it."""
        try:
            return operator.attrgetter(path)(owner)
        except AttributeError as error:
            raise self._refusal(f"{type(owner).__name__}.{path}", package.partition(".")[0]) from error

    def _refusal(self, name: str, package: str) -> SetupError:
        return SetupError(
            f"{self.title} needs `{name}`, which {package} {sys.modules[package].__version__} does not have. "
            f"lightning_zero {__version__} is tested with {package} {_TESTED_VERSIONS[package]}. Install such a "
            "version, or a newer lightning_zero."
        )


class Missing:
    """Takes the place of a missing name and of its attributes, and raises `SetupError` when called."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> Missing:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SetupError(self._message)


def check_torch_version() -> None:
    """Refuse a torch that is too old. pip enforces this too, but a checkout can run without being installed."""
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise SetupError(f"lightning_zero needs torch {oldest} or newer, and this is {torch.__version__}. Upgrade it.")
