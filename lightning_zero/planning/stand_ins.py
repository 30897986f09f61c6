"""What a `Rollback` puts in the place of objects that it cannot save, or that would take too long to save."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any


class UnrepeatableError(RuntimeError):
    """The trial needs something that cannot be rewound."""


def _guarded(operation: Callable[..., Any]) -> Any:
    def method(self: Unrepeatable, /, *args: Any, **kwargs: Any) -> Any:
        original, bystanders = vars(self)["_guard"]
        if threading.current_thread() not in bystanders:
            raise UnrepeatableError(f"it would use a {type(original).__name__}, which cannot be rewound")
        return operation(original, *args, **kwargs)

    return method


class Unrepeatable:
    """Refuses the trial any use of an object. Threads that were running before, such as a prefetcher, still get it."""

    def __init__(self, original: object) -> None:
        vars(self)["_guard"] = original, set(threading.enumerate()) - {threading.current_thread()}

    __getattr__ = _guarded(getattr)
    __setattr__ = _guarded(setattr)
    __getitem__ = _guarded(operator.getitem)
    __call__ = _guarded(operator.call)
    __iter__ = _guarded(iter)
    __next__ = _guarded(next)


class WatchedList(list[Any]):
    """A copy of a long list, which shows `save` each member that the trial takes out."""

    save: Callable[[Any], Any]

    def __getitem__(self, index: Any) -> Any:
        return self.save(super().__getitem__(index))

    def __iter__(self) -> Iterator[Any]:
        return map(self.save, super().__iter__())

    def pop(self, index: Any = -1) -> Any:
        return self.save(super().pop(index))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self.copy(),)


class WatchedDict(dict[Any, Any]):
    """Likewise, for a dict."""

    save: Callable[[Any], Any]

    def __getitem__(self, key: Any) -> Any:
        return self.save(super().__getitem__(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return self.save(super().get(key, default))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.copy(),)
