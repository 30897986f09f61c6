"""Trains a drawn case with its user's habits, under our strategy and under the reference."""

import copy
import logging
import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities import grad_norm
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_zero import MoEStrategy, ZeroStrategy
from lightning_zero.moe import collect_losses
from tests.checkpoint.tools import read
from tests.differential.models import Net, may_be_split, tensor_parallel_plan
from tests.models import momentum_sgd, quiet_trainer

# Each shows a wrongly scaled gradient: the adaptive ones have an eps of about a gradient's size.
OPTIMIZERS = {
    "sgd": momentum_sgd,
    "nesterov": partial(torch.optim.SGD, lr=0.05, momentum=0.5, nesterov=True),
    "adamw": partial(torch.optim.AdamW, lr=0.01, eps=0.1),
    "adamw foreach": partial(torch.optim.AdamW, lr=0.01, eps=0.1, amsgrad=True, foreach=True),
    "rmsprop": partial(torch.optim.RMSprop, lr=0.01, eps=0.1, momentum=0.5),
}
CLIP_AT = {None: None, "norm": 0.8, "value": 0.05}  # some gradients lie above, and some below
CLAMP_AT = 0.75


def build_net(case, rank):
    """Each rank starts from other weights and buffers, until rank 0's are broadcast."""
    torch.manual_seed(100 * case.seed + rank)
    return Net(case)


def batch_of(case, step, data_rank):
    """Its size differs between ranks too."""
    generator = torch.Generator().manual_seed(hash((case.seed, step, data_rank)) % 2**32)
    tokens = torch.randint(case.model.vocabulary, (3 + (step + data_rank) % 2, 4), generator=generator)
    return {"tokens": tokens, "step": step, "data_rank": data_rank}


class Program(pl.LightningModule):
    """A step takes the batches of `data_ranks`: this rank's own, or in the joined reference all."""

    def __init__(self, case, data_ranks):
        super().__init__()
        self.case = case
        self.habits = case.habits
        self.data_ranks = data_ranks
        self.net = build_net(case, dist.get_rank())
        self.automatic_optimization = self.habits.manual is None
        self.losses = {rank: [] for rank in data_ranks}
        self.norms = []

    def train_dataloader(self):
        steps = range(self.current_epoch * self.habits.batches, (self.current_epoch + 1) * self.habits.batches)
        batches = [[batch_of(self.case, step, rank) for rank in self.data_ranks] for step in steps]
        return DataLoader(batches, batch_size=None)

    def val_dataloader(self):
        counts = {rank: 1 + rank % 3 if self.habits.validation == "uneven" else 2 for rank in self.data_ranks}
        batches = [
            [batch_of(self.case, 100 + step, rank) for rank, count in counts.items() if step < count]
            for step in range(max(counts.values()))
        ]
        return DataLoader(batches, batch_size=None)

    def loss_of(self, batch):
        has_experts = any(block.kind == "experts" for block in self.case.model.blocks)
        with collect_losses(self.net) if has_experts else nullcontext([]) as balancing:
            logits = self.net(**batch)
        logits = logits.float() if self.case.has_masters else logits
        loss = F.cross_entropy(logits.flatten(0, 1), batch["tokens"].roll(1, 1).flatten()) + sum(balancing)
        self.losses[batch["data_rank"]].append(loss.item())
        return loss

    def training_step(self, batches, index):
        loss = sum(map(self.loss_of, batches)) / len(batches)
        if self.habits.regularizer:  # one on split parameters is refused
            chosen = (p for name, p in self.named_parameters() if not (self.case.is_split and may_be_split(name)))
            loss = loss + 0.02 * sum(parameter.square().sum() for parameter in chosen)
        return loss if self.automatic_optimization else self.optimize(loss, index)

    def validation_step(self, batches, index):
        self.log("validation", sum(map(self.loss_of, batches)), sync_dist=True, batch_size=1)

    def optimize(self, loss, index):
        habits = self.habits
        steps = (index + 1) % habits.accumulation == 0 or index + 1 == habits.batches
        stays_local = habits.manual == "no_sync" and not steps and self.trainer.world_size > 1
        with self.trainer.strategy.block_backward_sync() if stays_local else nullcontext():
            self.manual_backward(loss / habits.accumulation)
        if not steps:
            return
        self.read_norms()
        optimizers = as_list(self.optimizers())
        for optimizer in optimizers:
            self.clip_gradients(optimizer, CLIP_AT[habits.clipping], habits.clipping)
            optimizer.step()
        for optimizer in optimizers:
            self.clear_gradients(optimizer)
        if habits.scheduler == "step" or (habits.scheduler and index + 1 == habits.batches):
            for scheduler in as_list(self.lr_schedulers()):
                scheduler.step()

    def read_norms(self):
        if self.habits.reads_norms == "lightning":
            self.norms.append({name: float(norm) for name, norm in grad_norm(self, 2).items()})
        elif self.habits.reads_norms == "torch":
            gradients = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
            self.norms.append({"total": float(torch.nn.utils.get_total_norm(gradients))})

    def clear_gradients(self, optimizer):
        how = self.habits.zero_grad or ""
        if how == "by hand":
            for parameter in self.parameters():
                parameter.grad = None
        else:
            (self if "module" in how else optimizer).zero_grad(set_to_none="zeros" not in how)

    def on_train_batch_start(self, batches, index):
        if self.habits.unfreezes and self.global_step > 0:
            self.requires_grad_(True)

    def on_train_batch_end(self, output, batches, index):
        for parameter in self.parameters() if self.habits.clamps else ():
            with torch.no_grad():
                (parameter.data if self.habits.clamps == "data" else parameter).clamp_(-CLAMP_AT, CLAMP_AT)

    def configure_optimizers(self):
        habits = self.habits
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad or habits.holds_frozen]
        shares = [parameters[::2], parameters[1::2]] if habits.manual == "two optimizers" else [parameters]
        optimizers = [self.build_optimizer(self.groups_of(share)) for share in shares]
        if habits.scheduler is None:
            return optimizers
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8) for optimizer in optimizers]
        return optimizers, [{"scheduler": scheduler, "interval": habits.scheduler} for scheduler in schedulers]

    def groups_of(self, parameters):
        if not self.habits.groups:
            return [{"params": parameters}]
        return [
            {"params": [parameter for parameter in reversed(parameters) if parameter.ndim < 2], "lr": 0.03},
            {"params": [parameter for parameter in parameters if parameter.ndim >= 2], "weight_decay": 0.1},
        ]

    def build_optimizer(self, groups):
        return OPTIMIZERS[self.habits.optimizer](groups)


def as_list(one_or_more):
    return one_or_more if isinstance(one_or_more, list) else [one_or_more]


# These hooks change what the strategy does with gradients by being there, so a program gets them only if it needs them.


class ReadsNorms:
    def on_before_optimizer_step(self, optimizer):
        self.read_norms()


class ClearsGradients:
    def optimizer_zero_grad(self, epoch, index, optimizer):
        self.clear_gradients(optimizer)


class KeepsMasters:
    def build_optimizer(self, groups):
        uncast = dict(zip(self.parameters(), build_net(self.case, rank=0).parameters(), strict=True))
        # No float32 copy is kept of a frozen parameter, so its master starts from its rounded weight.
        uncast = {p: full if p.requires_grad else p.detach().float() for p, full in uncast.items()}
        return PlainMasters(groups, uncast, super().build_optimizer)


class PlainMasters(torch.optim.Optimizer):
    """Master weights in plain torch, with a state dict in our format. Its own groups have the 16-bit weights."""

    def __init__(self, groups, uncast, build):
        self.masters = {p: uncast[p].detach() for group in groups for p in group["params"]}
        self.inner = build([group | {"params": [self.masters[p] for p in group["params"]]} for group in groups])
        paired = zip(self.inner.param_groups, groups, strict=True)
        super().__init__([inner | {"params": group["params"]} for inner, group in paired], self.inner.defaults)

    def step(self, closure):
        loss = closure()
        with torch.no_grad():
            self.follow()
            for weight, master in self.masters.items():
                master.grad = None if weight.grad is None else weight.grad.float()
            self.inner.step()
            for weight, master in self.masters.items():
                weight.copy_(master)
        return loss

    def follow(self):
        """Take over the scheduler's learning rates, and the weights that the program has overwritten."""
        for inner, own in zip(self.inner.param_groups, self.param_groups, strict=True):
            inner.update(own | {"params": inner["params"]})
        for weight, master in self.masters.items():
            master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight.detach()))

    def state_dict(self):
        self.follow()
        return self.inner.state_dict() | {"lightning_zero": {"master_weights": dict(enumerate(self.masters.values()))}}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        for inner, own in zip(self.inner.param_groups, self.param_groups, strict=True):
            own.update(inner | {"params": own["params"]})
        for index, master in enumerate(self.masters.values()):
            master.copy_(state["lightning_zero"]["master_weights"][index])


def program_class(case, is_reference):
    habits = case.habits
    wanted = {
        ReadsNorms: habits.reads_norms and not habits.manual,
        ClearsGradients: habits.zero_grad and not habits.manual,
        KeepsMasters: case.has_masters and is_reference,
    }
    return type("Drawn", (*filter(wanted.get, wanted), Program), {})


def our_strategy(case, layout):
    arguments = dict(layout.strategy)
    if layout.tensor_parallel_size > 1:
        plan = tensor_parallel_plan(case.model)
        arguments.update(tensor_parallel_size=layout.tensor_parallel_size, tensor_parallel_plan=plan)
    if layout.expert_parallel_size > 1:
        return MoEStrategy(expert_parallel_size=layout.expert_parallel_size, **arguments)
    return ZeroStrategy(**arguments)


def fit(case, number, folder, strategy, data_ranks, is_reference, **arguments):
    habits = case.habits
    if not habits.manual:
        arguments.update(
            accumulate_grad_batches=habits.accumulation,
            gradient_clip_val=CLIP_AT[habits.clipping],
            gradient_clip_algorithm=habits.clipping,
        )
    trainer = quiet_trainer(
        strategy,
        precision=habits.precision,
        max_epochs=case.layouts[number].max_epochs,
        limit_val_batches=1.0 if habits.validation else 0,
        num_sanity_val_steps=int(habits.validation == "sanity check"),
        reload_dataloaders_every_n_epochs=1,
        **arguments,
    )
    program = program_class(case, is_reference)(case, data_ranks)
    trainer.fit(program, ckpt_path=folder / f"{number - 1}.ckpt" if number else None)
    trainer.save_checkpoint(folder / f"{number}.ckpt")
    names = {parameter: name for name, parameter in program.net.named_parameters()}
    return {
        "weights": copy.deepcopy(dict(program.net.state_dict())),
        "losses": program.losses,
        "norms": program.norms,
        "checkpoint": read(folder / f"{number}.ckpt") if trainer.is_global_zero else None,
        "optimized": [[names[p] for group in o.param_groups for p in group["params"]] for o in trainer.optimizers],
    }


# Every Trainer would search all installed packages for callbacks, which takes about as long as a case's training.
@mock.patch(
    "pytorch_lightning.trainer.connectors.callback_connector._load_external_callbacks", mock.Mock(return_value=[])
)
def train_both(rank, case, number, folder):
    """Run the case's layout `number`. Return our result and the reference's, which only rank 0 has if it is joined.

    Under DDP the ranks of a tensor-parallel group get the same batch too, which leaves the average as it is.
    """
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    layout = case.layouts[number]
    own = [rank // layout.tensor_parallel_size]
    expected = None
    if case.reference == "ddp":
        expected = fit(case, number, folder / "ddp", DDPStrategy(find_unused_parameters=True), own, is_reference=True)
    elif rank == 0:
        expected = fit(case, number, folder / "joined", "auto", range(layout.data_size), is_reference=True, devices=1)
    return fit(case, number, folder / "ours", our_strategy(case, layout), own, is_reference=False), expected
