"""The nested dicts, lists and tuples that a checkpoint is made of."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

Path = tuple[Any, ...]


def rebuilt(node: Any, replace: Callable[[Any, Path], Any], path: Path = ()) -> Any:
    """With `replace(node, path)` in the place of each node. Containers keep their class and attributes."""
    if (replacement := replace(node, path)) is not node:
        return replacement
    if not (isinstance(node, dict) or type(node) in (list, tuple)):
        return node
    changes = {}
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        if (new := rebuilt(child, replace, (*path, key))) is not child:
            changes[key] = new
    if not changes:
        return node
    changed: Any = copy.copy(node) if isinstance(node, dict) else list(node)
    for key, new in changes.items():
        changed[key] = new
    return tuple(changed) if type(node) is tuple else changed
