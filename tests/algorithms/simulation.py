"""Each algorithm's rule in one process, on a matrix with a row of weights per rank. It uses nothing of the package."""

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from tests.comm.rounding import rounded
from tests.models import INPUTS, OUTPUTS, batches, loss_of


def network():
    torch.manual_seed(0)
    layers = nn.Linear(INPUTS, 32), nn.Tanh(), nn.Linear(32, 24), nn.Tanh(), nn.Linear(24, OUTPUTS)
    return nn.Sequential(*layers).double()


SIZES = [32 * INPUTS, 32, 24 * 32, 24, OUTPUTS * 24, OUTPUTS]


def int8(values):
    """In float32. Each tensor has blocks of its own."""
    return torch.cat([rounded(part) for part in values.split(SIZES)])


def mean(rows):
    return rows.mean(0).expand_as(rows)


def int8_mean(rows):
    return int8(torch.stack([int8(row) for row in rows]).mean(0)).to(rows.dtype).expand_as(rows)


def pair_mean(rows, exchange):
    half, mixed = len(rows) // 2, rows.clone()
    for low in range(half):
        high = half + (low + exchange) % half
        mixed[low] = mixed[high] = (rows[low] + rows[high]) / 2
    return mixed


class Ring:
    """z = x + (L + R) / 3 - 5w / 3 and w += Q(z). The new x is w + z, before z is rounded."""

    def __init__(self, start):
        self.published = start

    def __call__(self, rows):
        w = self.published.expand_as(rows)
        z = rows + (w.roll(1, 0) + w.roll(-1, 0)) / 3 - 5 * w / 3
        self.published = w + torch.stack([int8(row) for row in z])
        return w + z


class SGD:
    def __init__(self, lr=0.05, momentum=0.8, weight_decay=0.02):
        self.lr, self.momentum, self.weight_decay, self.moments = lr, momentum, weight_decay, 0

    def __call__(self, x, gradient):
        self.moments = self.momentum * self.moments + gradient + self.weight_decay * x
        return x - self.lr * self.moments


class QAdam:
    def __init__(self, lr, warmup_steps, weight_decay=0.0, betas=(0.9, 0.999), eps=1e-8):
        self.lr, self.warmup, self.weight_decay, self.betas, self.eps = lr, warmup_steps, weight_decay, betas, eps
        self.t = self.m = self.v = 0

    def __call__(self, x, gradient):
        (beta1, beta2), gradient, self.t = self.betas, gradient + self.weight_decay * x, self.t + 1
        self.m = beta1 * self.m + (1 - beta1) * gradient
        m_hat = self.m / (1 - beta1**self.t)
        if self.t <= self.warmup:
            self.v = beta2 * self.v + (1 - beta2) * gradient**2
            self.v_hat = self.v / (1 - beta2**self.t)
        else:
            self.v_hat = torch.maximum(self.v_hat, m_hat**2)
        return x - self.lr * m_hat / (self.v_hat.sqrt() + self.eps)


class Simulation:
    """`history[step]` is every rank's weights after that step.

    Args:
        host_size: Above 1, hosts average first, and the rule runs between them.
        averaged_after: Steps after which the replicas are averaged, as for validation.
        skipped: Pairs of a step and a rank that leaves its update out.
    """

    def __init__(
        self,
        size,
        algorithm,
        update=None,
        *,
        accumulation=1,
        clip=None,
        host_size=1,
        averaged_after=(),
        skipped=(),
        **arguments,
    ):
        self.size, self.algorithm, self.update, self.arguments = size, algorithm, update or SGD(), arguments
        self.accumulation, self.clip, self.host_size = accumulation, clip, host_size
        self.averaged_after, self.skipped = averaged_after, skipped
        self.net, self.history = network(), []
        self.restart(parameters_to_vector(self.net.parameters()).detach())

    def restart(self, weights):
        self.x, self.ring = weights.repeat(self.size, 1), Ring(weights)

    def run(self, steps):
        data = [batches(steps * self.accumulation, rank) for rank in range(self.size)]
        for step in range(steps):
            window = slice(step * self.accumulation, (step + 1) * self.accumulation)
            self.take_step(
                step, torch.stack([self.gradient(x, own[window]) for x, own in zip(self.x, data, strict=True)])
            )
            self.history.append(self.x)
            if step in self.averaged_after:
                self.restart(self.x.mean(0))
        return torch.stack(self.history), self.x.mean(0)

    def gradient(self, weights, window):
        vector_to_parameters(weights.clone(), self.net.parameters())
        loss = sum(loss_of(self.net, (x.double(), y)) for x, y in window) / len(window)
        return parameters_to_vector(torch.autograd.grad(loss, list(self.net.parameters())))

    def take_step(self, step, gradients):
        exchange, rest = divmod(step, self.arguments.get("communication_interval", 1))
        if self.algorithm == "bytegrad" or (self.algorithm == "qadam" and step >= self.update.warmup):
            gradients = self.between_hosts(gradients, int8_mean)
        elif self.algorithm in ("gradient_allreduce", "qadam") or step < self.arguments.get("warmup_steps", 0):
            gradients = mean(gradients)
        if not self.arguments.get("average", True):
            gradients = gradients * self.size
        if self.clip:
            gradients = gradients * (self.clip / (gradients.norm(dim=1, keepdim=True) + 1e-6)).clamp(max=1)
        if self.algorithm == "decentralized" and not rest:
            pairs = self.arguments.get("peer_selection_mode") == "shift_one"
            self.x = self.between_hosts(self.x, lambda rows: pair_mean(rows, exchange) if pairs else mean(rows))
        skips = torch.tensor([[(step, rank) in self.skipped] for rank in range(self.size)])
        self.x = torch.where(skips, self.x, self.update(self.x, gradients))
        if self.algorithm == "low_precision_decentralized" and not rest:
            self.x = self.between_hosts(self.x, self.ring)

    def between_hosts(self, rows, rule):
        return rule(rows.unflatten(0, (-1, self.host_size)).mean(1)).repeat_interleave(self.host_size, dim=0)
