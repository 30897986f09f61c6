"""Adam whose variance stops following the gradients after a warm-up."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from lightning_zero import _private_torch
from lightning_zero.algorithms.base import check_count
from lightning_zero.errors import SetupError


class QAdamOptimizer(Optimizer):
    """The optimizer of `BaguaStrategy(algorithm="qadam")`. It works under any other strategy too.

    For a parameter's first `warmup_steps` steps it is `torch.optim.Adam`. Then the bias-corrected variance is frozen,
    except that it rises to the square of the bias-corrected momentum wherever that is larger. So no weight moves by
    more than `lr` in a step, even if it had no gradient in the warm-up.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        warmup_steps: For how many steps the variance is estimated, and gradients are sent uncompressed.
        betas: The decay rates of the momentum and of the variance.
        eps: Added to the root of the variance.
        weight_decay: An L2 penalty, added to the gradient as in `torch.optim.Adam`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        warmup_steps: int = 100,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "warmup_steps": warmup_steps, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        _check_settings(defaults)
        super().__init__(params, defaults)

    @property
    def warmup_steps(self) -> int:
        """The default warm-up length of the parameter groups. Bagua's optimizer has this attribute too."""
        return self.defaults["warmup_steps"]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            _check_settings(self.defaults | param_group)
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # Bagua's and Adam's checkpoints lack it
            group.setdefault("warmup_steps", self.warmup_steps)

    def _is_warm(self) -> bool:
        """Return whether any parameter has finished its warm-up."""
        return any(
            self.state.get(parameter, {}).get("step", 0) >= group["warmup_steps"]
            for group in self.param_groups
            for parameter in group["params"]
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            for group in self.param_groups:
                for step, parameters in self._count_step(group):
                    self._update(parameters, group, step)
        return loss

    def _count_step(self, group: dict[str, Any]) -> list[tuple[int, list[Tensor]]]:
        """Advance the step count of each parameter that has a gradient, and return them in batches by that count."""
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if any(parameter.grad.is_sparse for parameter in parameters):
            raise RuntimeError("QAdamOptimizer does not take sparse gradients. Build embeddings with `sparse=False`.")
        batches: dict[object, tuple[int, list[Tensor]]] = {}
        for parameter in parameters:
            state = self.state[parameter]
            if not state:
                state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
            step = state["step"] = int(state["step"]) + 1
            # Batching saves kernel launches on a GPU. On a CPU, one tensor at a time stays in the cache.
            kind = id(parameter) if parameter.is_cpu else (step, parameter.device, parameter.dtype)
            batches.setdefault(kind, (step, []))[1].append(parameter)
        return list(batches.values())

    def _update(self, parameters: list[Tensor], group: dict[str, Any], step: int) -> None:
        foreach = _private_torch.foreach
        (beta1, beta2) = group["betas"]
        warmup = group["warmup_steps"]
        weights = _as_real(parameters)
        gradients = _as_real([parameter.grad for parameter in parameters])
        momenta, variances = (_as_real([self.state[p][key] for p in parameters]) for key in ("exp_avg", "exp_avg_sq"))
        correction1 = 1 - beta1**step
        correction2 = 1 - beta2 ** min(step, warmup)
        if group["weight_decay"]:
            gradients = foreach("add")(gradients, weights, alpha=group["weight_decay"])
        foreach("lerp_")(momenta, gradients, 1 - beta1)
        if step <= warmup:
            foreach("mul_")(variances, beta2)
            foreach("addcmul_")(variances, gradients, gradients, 1 - beta2)
        else:
            floors = foreach("mul")(momenta, math.sqrt(correction2) / correction1)
            foreach("mul_")(floors, floors)
            foreach("maximum_")(variances, floors)
            del floors
        roots = foreach("sqrt")(variances)
        foreach("div_")(roots, math.sqrt(correction2))
        foreach("add_")(roots, group["eps"])
        foreach("addcdiv_")(weights, momenta, roots, -float(group["lr"]) / correction1)


def _as_real(tensors: list[Any]) -> list[Tensor]:
    return [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors]


def _check_settings(group: dict[str, Any]) -> None:
    check_count("warmup_steps", group["warmup_steps"], least=1)
    for name in ("lr", "eps", "weight_decay"):
        if not (isinstance(group[name], int | float | Tensor) and group[name] >= 0):
            raise SetupError(f"`{name}` must be a number of at least 0, not {group[name]!r}.")
    betas = group["betas"]
    is_pair = isinstance(betas, tuple | list) and len(betas) == 2
    if not (is_pair and all(isinstance(beta, int | float) and 0 <= beta < 1 for beta in betas)):
        raise SetupError(f"`betas` must be two numbers from 0 to below 1, not {betas!r}.")
