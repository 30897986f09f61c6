"""Tensorwise optimizers and weight averaging on split parameters, against DDP on the same samples."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import EMAWeightAveraging, StochasticWeightAveraging, WeightAveraging
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from lightning_zero import MoEStrategy, Topology, ZeroStrategy, parallelize, placement, shard
from lightning_zero.core.placement import split_of
from lightning_zero.errors import SetupError
from lightning_zero.moe import MoE
from lightning_zero.testing import RunIf, mock_backend
from tests.checkpoint.tools import At, failing, read
from tests.models import assert_same, quiet_trainer, rank_device
from tests.parallel.tensor.models import PLAN, WIDTH, Module, build, from_all_ranks, loader, loss_of, sgd, split, tokens
from tests.ranks import on_ranks

KEYS = "state_dict", "optimizer_states", "current_model_state", "averaging_state", "callbacks"


class Lars(torch.optim.Optimizer):
    """It shows a wrongly scaled gradient, a norm over one slice, and state that its constructor made for a slice."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["velocity"] = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                state = self.state[parameter]
                state["velocity"].mul_(0.9).add_(parameter.grad)
                state["columns"] = state.get("columns", 0) + parameter.grad.sum(0)
                parameter.sub_(state["velocity"] * group["lr"] / (1 + parameter.norm()))
        return loss


class Validated(Module):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.losses = []

    def validation_step(self, batch, index):
        self.losses.append(self.all_gather(loss_of(self.net, batch)).mean())


class WithMuon(Validated):
    """In float64, since Muon rounds to bfloat16, which would magnify the last bits of a float32 gradient."""

    def __init__(self):
        super().__init__(build("net").double())
        self.automatic_optimization = False

    def configure_optimizers(self):
        matrices = [p for p in self.net.blocks.parameters() if p.ndim == 2]
        others = [p for p in self.parameters() if all(p is not each for each in matrices)]
        # The keys' bias has a gradient of zero. With its usual eps, Adafactor would scale up the rounding errors there.
        adafactor = partial(torch.optim.Adafactor, eps=(1e-3, 1e-3))
        return getattr(torch.optim, "Muon", adafactor)(matrices, lr=0.05), adafactor(others)

    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(loss_of(self.net, batch))
        nn.utils.clip_grad_norm_(self.parameters(), 0.3)
        for optimizer in self.optimizers():
            optimizer.step()


def with_experts(optimizer=sgd):
    net = build("net")
    net.blocks[1] = MoE(WIDTH, 8, num_experts=4)
    return Validated(net, optimizer)


def tensor_parallel(stage, strategy=ZeroStrategy, plan=PLAN, **arguments):
    return strategy(stage, tensor_parallel_size=2, tensor_parallel_plan=plan, **arguments)


def fit(module, strategy, path, epochs, resume=None, callbacks=(), **arguments):
    """Take two steps of four samples an epoch, and save after each epoch."""
    replicas = dist.get_world_size() // (1 if strategy == "ddp" else 2)
    saving = At(on_train_epoch_end=lambda trainer: trainer.save_checkpoint(f"{path}{trainer.current_epoch + 1}"))
    arguments |= {"max_epochs": epochs, "callbacks": [*callbacks, saving], "use_distributed_sampler": True}
    loaders = loader(8, 4 // replicas), loader(4, 4 // replicas)
    quiet_trainer(strategy, **arguments).fit(module, *loaders, ckpt_path=resume)


def assert_same_checkpoints(ours, theirs):
    assert_same(*({key: value for key, value in read(path).items() if key in KEYS} for path in (ours, theirs)))


def resumes_as_ddp(folder, make_module, strategies, make_callbacks=list):
    """Train one epoch with each strategy, from the checkpoint of the one before."""
    folder.mkdir(exist_ok=True)
    for epoch, strategy in enumerate(strategies, 1):
        results = []
        for name, each in ("ddp", "ddp"), ("ours", strategy):
            resume = folder / f"{name}{epoch - 1}" if epoch > 1 else None
            fit(module := make_module(), each, folder / name, epoch, resume, make_callbacks())
            results.append((module.state_dict(), module.losses))
        assert_same(results[1], results[0], path=f"{folder.name}, epoch {epoch}")
        assert_same_checkpoints(folder / f"ours{epoch}", folder / f"ddp{epoch}")


def tensorwise_optimizers(folder):
    strategies = [
        tensor_parallel(1, checkpoint_format="sharded", bucket_size_mb=0.002),
        tensor_parallel(3, offload_optimizer=True),
        tensor_parallel(2, checkpoint_format="sharded", shard_size=2),
    ]
    resumes_as_ddp(folder / "muon", WithMuon, strategies)
    strategies = [
        tensor_parallel(stage, MoEStrategy, optimizer_kind="tensorwise", checkpoint_format=kind)
        for stage, kind in [(2, "full"), (3, "sharded")]
    ]
    resumes_as_ddp(folder / "lars", lambda: with_experts(Lars), strategies)


def masters_and_one_owner_for_each_tensor():
    """The gradients are given, since bfloat16 would round a split layer's in another way."""
    reference = build("net").bfloat16().to(rank_device())
    model = copy.deepcopy(reference)
    plain = torch.optim.Adafactor(reference.float().parameters())
    model, optimizer = split(model, optimizer=torch.optim.Adafactor, master_weights=True)
    torch.manual_seed(0)
    for _ in range(2):
        optimizer.zero_grad()
        loss = 0
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            theirs.grad = torch.randint(-4, 5, theirs.shape).to(theirs)
            own = found.slice(theirs.grad) if (found := split_of(ours)) else theirs.grad
            is_summed = ours.ndim == 1 and len(ours) == 4  # the norms of heads
            loss += (ours * own / (1 + is_summed)).sum()
        loss.backward()
        optimizer.step()
        plain.step()
        optimizer.load_state_dict(saved := optimizer.state_dict())
    assert_same(saved["state"], plain.state_dict()["state"])
    assert_same(list(saved["lightning_zero"]["master_weights"].values()), [p.data for p in reference.parameters()])
    counts = from_all_ranks(len(optimizer.state))
    assert min(counts) > 0
    assert sum(counts) == len(plain.state)


def a_second_optimizer_changes_the_layout():
    models = [build("net").to(rank_device()) for _ in range(2)]
    parallelize(models[0], topology := Topology(2), tensor_parallel_plan=PLAN)
    optimizers = [[sgd(model.parameters()), torch.optim.Adafactor([model.head.bias])] for model in models]
    shard(models[0], optimizers[0], topology=topology)
    batch = next(iter(loader(4, 4)))
    for step in range(3):
        for model, own, rows in zip(
            models, optimizers, (batch.chunk(2)[topology.data_parallel_rank], batch), strict=True
        ):
            if step == 1:
                own[1].add_param_group({"params": [model.blocks[0].up.weight]})
            model.zero_grad()
            loss_of(model, rows).backward()
            for optimizer in own:
                optimizer.step()
    assert placement(models[0].blocks[0].up.weight).split_size == 2
    assert_same(
        *(
            [model.state_dict(), *(each.state_dict() for each in own)]
            for model, own in zip(models, optimizers, strict=True)
        )
    )


def a_full_disk_raises_on_every_rank(disk):
    model, optimizer = split(
        build("net"), optimizer=torch.optim.Adafactor, offload_optimizer=disk, bucket_size_mb=0.002
    )
    loss_of(model, tokens(2)).backward()
    with failing("pwritev"), pytest.raises(SetupError, match=r"On rank 1: .*No space left"):
        optimizer.step()


def moving_averages(folder):
    def ema():
        return [EMAWeightAveraging(decay=0.6)]

    def llama():
        return Validated(build("llama", num_key_value_heads=1, intermediate_size=2 * WIDTH))

    strategies = [tensor_parallel(2, plan=None, checkpoint_format="sharded"), tensor_parallel(3, plan=None)]
    resumes_as_ddp(folder / "llama", llama, strategies, ema)
    strategies = [tensor_parallel(1, MoEStrategy), tensor_parallel(3, MoEStrategy, checkpoint_format="sharded")]
    resumes_as_ddp(folder / "experts", with_experts, strategies, ema)


def stochastic_averages(folder):
    def swa():
        return StochasticWeightAveraging(0.05, swa_epoch_start=1, annealing_epochs=1, device=None)

    fit(expected := Validated(), "ddp", folder / "ddp", 3, callbacks=[swa()])
    for stage, resume in (2, None), (3, folder / "ours1"):
        fit(module := Validated(), tensor_parallel(stage), folder / "ours", 3, resume, [callback := swa()])
        assert_same(module.state_dict(), expected.state_dict())
        assert_same_checkpoints(folder / "ours3", folder / "ddp3")
    if dist.get_rank() == 0:  # the average is plain again, so one rank may read it
        assert_same(callback.state_dict()["average_model_state"], expected.state_dict())


def averages_that_cannot_follow(folder):
    class Late(Module):
        def configure_model(self):
            self.extra = nn.Linear(2, 2)

    def normalized(average, weight, _):
        return average + weight / weight.norm()

    with pytest.raises(MisconfigurationException, match="Only some ranks have a callback that averages"):
        fit(Validated(), tensor_parallel(2), folder / "a", 1, callbacks=[WeightAveraging()] * (dist.get_rank() == 0))
    with pytest.raises(MisconfigurationException, match="StochasticWeightAveraging has copied the module before"):
        fit(Late(), tensor_parallel(2), folder / "a", 1, callbacks=[StochasticWeightAveraging(0.1)])
    for stage in 2, 3:
        with pytest.raises(RuntimeError, match="slice alone"):
            fit(Validated(), tensor_parallel(stage), folder / "a", 1, callbacks=[WeightAveraging(avg_fn=normalized)])


def optimizers(folder, disk):
    tensorwise_optimizers(folder)
    masters_and_one_owner_for_each_tensor()
    a_second_optimizer_changes_the_layout()
    a_full_disk_raises_on_every_rank(disk)


def averages(folder):
    moving_averages(folder)
    stochastic_averages(folder)
    averages_that_cannot_follow(folder)


@pytest.mark.slow
def test_tensorwise_optimizers(tmp_path, disk, device):
    on_ranks(optimizers, 4, args=(tmp_path, disk), device=device)


@pytest.mark.slow
@RunIf(packages=["transformers"])
def test_weight_averaging(tmp_path, device):
    on_ranks(averages, 4, args=(tmp_path,), device=device)


def test_owners_exchange_twice_for_each_bucket():
    with mock_backend(world_size=2) as record:
        model, optimizer = split(build("net"), optimizer=torch.optim.Adafactor)
        loss_of(model, tokens(2)).backward()
        record.clear()
        optimizer.step()
        assert record.names.count("all_to_all") == 2
        assert all(parameter.isfinite().all() for parameter in model.parameters())
