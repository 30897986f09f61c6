"""What the tests of the algorithms and of `BaguaStrategy` share."""

from functools import partial

import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector

from lightning_zero import QAdamOptimizer
from tests.algorithms import simulation
from tests.models import Module, loader, momentum_sgd, rank_device

STEPS = 6


QADAM = {"lr": 0.01, "warmup_steps": 3, "weight_decay": 0.05}


def weights_of(module):
    return parameters_to_vector(module.parameters()).detach().cpu()


class Traced(Module):
    def __init__(self, algorithm, accumulation=1):
        optimizer = partial(QAdamOptimizer, **QADAM) if algorithm == "qadam" else momentum_sgd
        super().__init__(simulation.network(), optimizer)
        self.accumulation = accumulation

    def forward(self, x):
        return self.net(x.double())

    def train_dataloader(self):
        return loader(STEPS * self.accumulation)

    def on_train_batch_end(self, outputs, batch, index):
        if (index + 1) % self.accumulation == 0:
            self.seen.append(weights_of(self))


def assert_equal_everywhere(tensor):
    tensor = tensor.to(rank_device())
    everyone = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, tensor)
    assert all(torch.equal(tensor, other) for other in everyone)


def module_for(algorithm, cls=Module, net=None, warmup_steps=2):
    torch.manual_seed(0)
    qadam = partial(QAdamOptimizer, lr=0.02, warmup_steps=warmup_steps, weight_decay=0.01)
    return cls(net and net(), qadam if algorithm == "qadam" else momentum_sgd)
