"""Describe how a strategy's tensors differ from DDP's, one line for each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None
    atol: float | None
    atol_scale: float = 1.0

    def of(self, dtype: torch.dtype) -> tuple[float, float]:
        if not (dtype.is_floating_point or dtype.is_complex):
            return 0.0, 0.0
        # Wide enough for gradients that were summed in another order.
        rtol, atol = (1e-4, 1e-5) if dtype.itemsize >= 4 else (2e-2, 2e-3)
        return rtol if self.rtol is None else self.rtol, (atol if self.atol is None else self.atol) * self.atol_scale


def differences(label: str, actual: Any, expected: Any, tolerance: Tolerance) -> Iterator[str]:
    """Walk through nested mappings and sequences, as state dicts are."""
    if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
        yield from _tensor_differences(label, actual, expected, tolerance)
    elif isinstance(actual, Mapping) and isinstance(expected, Mapping):
        yield from _key_differences(label, actual, expected)
        for key in filter(actual.__contains__, expected):
            yield from differences(f"{label}[{key!r}]", actual[key], expected[key], tolerance)
    elif isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        yield from differences(label, dict(enumerate(actual)), dict(enumerate(expected)), tolerance)
    elif isinstance(actual, float) and isinstance(expected, float):
        pair = torch.tensor([actual, expected], dtype=torch.float64)
        yield from _tensor_differences(label, pair[0], pair[1], tolerance)
    elif type(actual) is not type(expected) or (isinstance(expected, int | str) and actual != expected):
        yield f"{label}: is {actual!r}, under DDP {expected!r}"


def optimizer_differences(
    label: str, actual: dict[str, Any], expected: dict[str, Any], parameter_names: list[str], tolerance: Tolerance
) -> Iterator[str]:
    actual_state, expected_state = (_by_entry(side.get("state", {}), parameter_names) for side in (actual, expected))
    yield from _key_differences(label, actual_state, expected_state)
    for entry in filter(actual_state.__contains__, expected_state):
        # Squared gradients can be far below any `atol` that suits weights.
        scale = min(1.0, max(map(_magnitude, expected_state[entry].values())))
        scaled = replace(tolerance, atol_scale=scale)
        yield from differences(f"{label}[{entry!r}]", actual_state[entry], expected_state[entry], scaled)
    yield from differences(label, {**actual, "state": None}, {**expected, "state": None}, tolerance)


def _by_entry(state: dict[Any, Any], parameter_names: list[str]) -> dict[str, dict[Any, Any]]:
    """Turn ``{index: {"exp_avg": tensor}}`` into ``{"exp_avg": {parameter name: tensor}}``."""
    names = dict(enumerate(parameter_names))
    entries: dict[str, dict[Any, Any]] = {}
    for index, values in state.items():
        for entry, value in values.items() if isinstance(values, Mapping) else [("state", values)]:
            entries.setdefault(entry, {})[names.get(index, index)] = value
    return entries


def _magnitude(value: Any) -> float:
    return float(_comparable(value).abs().max()) if isinstance(value, torch.Tensor) and value.numel() else 0.0


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to_dense().to("cpu", torch.complex128 if tensor.is_complex() else torch.float64)


def _key_differences(label: str, actual: Mapping[Any, Any], expected: Mapping[Any, Any]) -> Iterator[str]:
    yield from (f"{label}[{key!r}]: is missing" for key in expected if key not in actual)
    yield from (f"{label}[{key!r}]: does not exist under DDP" for key in actual if key not in expected)


def _tensor_differences(
    label: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance
) -> Iterator[str]:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        yield f"{label}: is {actual.dtype} {list(actual.shape)}, under DDP {expected.dtype} {list(expected.shape)}"
        return
    rtol, atol = tolerance.of(expected.dtype)
    actual, expected = _comparable(actual), _comparable(expected)
    differs = ~torch.isclose(actual, expected, rtol=rtol, atol=atol)
    if expected.isnan().any():
        yield f"{label}: holds NaN under DDP, so there is nothing to compare with"
    elif differs.any():
        yield (
            f"{label}: {int(differs.sum())} of {differs.numel()} elements differ, by up to"
            f" {float((actual - expected)[differs].abs().max()):.3g} (rtol={rtol:g}, atol={atol:.3g})"
        )
