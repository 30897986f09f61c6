import contextlib
import copy
import gc
import pickle
import time
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from lightning_zero import full_state_dict, no_sync, placement, shard
from lightning_zero.testing import mock_backend, spawn
from tests.models import (
    TINY_BUCKET_MB,
    WIDTH,
    Net,
    assert_same,
    batches,
    blunt_adam,
    loss_of,
    momentum_sgd,
    rank_device,
)
from tests.ranks import on_ranks


def pair(build=Net, optimizer=momentum_sgd, **options):
    """The same model under DDP and sharded, each with its optimizer. Ranks start from different weights."""
    ours = build().to(rank_device())
    theirs = DistributedDataParallel(copy.deepcopy(ours))
    sharded = shard(ours, optimizer(ours.parameters()), **{"bucket_size_mb": TINY_BUCKET_MB, **options})
    return (theirs, optimizer(theirs.parameters())), sharded


def without_sync(model):
    return model.no_sync() if isinstance(model, DistributedDataParallel) else no_sync(model)


def train(model, optimizer, micro_batches=1):
    norms = []
    for step in range(3):
        *early, last = batches(micro_batches, seed=step)
        for batch in early:
            with without_sync(model):
                loss_of(model, batch).backward()
        loss_of(model, last).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        optimizer.zero_grad(set_to_none=step != 1)
    return full_state_dict(getattr(model, "module", model)), optimizer.state_dict(), norms


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_same_as_ddp(world_size, device):
    def body():
        for options in {"stage": 1}, {"stage": 1, "full_gradients": False}, {"stage": 2}, {"stage": 3}:
            theirs, ours = pair(optimizer=blunt_adam, **options)
            assert_same(train(*ours, micro_batches=3), train(*theirs, micro_batches=3))

    on_ranks(body, world_size, device=device)


def test_the_objects_stay_the_users():
    def body():
        model = Net()
        optimizer = blunt_adam(parameters := list(model.parameters()))
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        assert shard(model, optimizer) == (model, optimizer)
        train(model, optimizer)
        with warnings.catch_warnings(action="error"):
            schedule.step()
        assert (type(model), type(optimizer).__name__) == (Net, "AdamW")
        assert isinstance(optimizer, torch.optim.AdamW)
        assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, parameters))
        assert_same(pickle.loads(pickle.dumps(model)).state_dict(), model.state_dict(), 0)
        clone = copy.deepcopy(optimizer)
        assert type(clone) is torch.optim.AdamW
        assert_same(clone.state_dict(), optimizer.state_dict(), 0)
        with pytest.raises(RuntimeError, match=r"`first.weight` is sharded.*state_dict"):
            optimizer.state[model.first.weight]

    on_ranks(body)


def test_each_rank_holds_its_share_of_state_and_gradients():
    def body():
        model = nn.Sequential(*(nn.Linear(300, 300) for _ in range(6)))
        optimizer = shard(model, blunt_adam(model.parameters()), bucket_size_mb=0.5)[1]
        whole_at_once = []
        model[0].weight.register_hook(
            lambda _: whole_at_once.append(sum(p.grad is not None for p in model.parameters()))
        )
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(300)).sum().backward()
            optimizer.step()
        assert whole_at_once[-1] <= 4  # of 12: the others were sent and freed while backward ran
        return sum(entry["exp_avg"].untyped_storage().nbytes() // 4 for entry in optimizer.state.values())

    shares, total = on_ranks(body, 3), 6 * 301 * 300
    assert sum(shares) == total
    assert max(shares) < total / 3 + 100


def test_no_sync_at_stage_1_is_local_and_may_be_uneven(device):
    def body(rank):
        theirs, ours = pair(stage=1)
        assert_same(train(*ours, micro_batches=1 + rank), train(*theirs, micro_batches=1 + rank))

    on_ranks(body, 3, device=device)


def test_uneven_no_sync_at_stage_2_is_an_error_and_not_a_hang():
    def body(rank):
        _, (model, optimizer) = pair()
        train(model, optimizer)
        with pytest.raises(RuntimeError, match=r"same number of them\. Use stage 1"):
            train(model, optimizer, micro_batches=1 + rank)

    spawn(body)


def test_a_step_with_unsynchronized_gradients_is_refused():
    def body():
        _, (model, optimizer) = pair(stage=1)
        with no_sync(model):
            loss_of(model, batches()[0]).backward()
        with pytest.raises(RuntimeError, match="differ between ranks"):
            optimizer.step()

    on_ranks(body)


def test_two_models_and_optimizer_lists_in_one_backward(device):
    def body():
        results, firsts, seconds = [], pair(), pair(stage=1)
        for (first, first_optimizer), (second, second_optimizer) in zip(firsts, seconds, strict=True):
            for batch in batches():
                loss_of(lambda x: first(x) * second(x), batch).backward()  # noqa: B023
                for optimizer in first_optimizer, second_optimizer:
                    optimizer.step()
                    optimizer.zero_grad()
            results.append([*first.parameters(), *second.parameters()])
        assert_same(*results)

    on_ranks(body, device=device)


def test_two_models_with_a_layer_that_one_rank_skips():
    class Skips(Net):
        def middle(self, x):
            return super().middle(x) if dist.get_rank() else self.layers[0](x)

    def body():
        torch.manual_seed(0)
        models = [nn.Sequential(*(nn.Linear(6, 6) for _ in range(20))), Skips()]
        theirs = DistributedDataParallel(copy.deepcopy(nn.Sequential(*models)), find_unused_parameters=True)
        optimizers = [momentum_sgd(model.parameters()) for model in (*models, theirs)]
        for model, optimizer in zip(models, optimizers[:2], strict=True):
            shard(model, optimizer, bucket_size_mb=TINY_BUCKET_MB)
        for batch in batches():
            loss_of(nn.Sequential(*models), batch).backward()
            loss_of(theirs, batch).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_same(nn.Sequential(*models).state_dict(), theirs.module.state_dict())

    on_ranks(body, timeout=60)


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        (lambda model, optimizer: loss_of(model, batches()[0]).backward(), "out of step"),
        (lambda model, optimizer: optimizer.param_groups[0].update(lr=1.0), "sync_dist=True"),
        (lambda model, optimizer: optimizer.zero_grad(), "clear them together"),
        (lambda model, optimizer: optimizer.zero_grad(set_to_none=False), "clear them together"),
    ],
    ids=["skips the step", "has another learning rate", "drops its gradients", "zeroes its gradients"],
)
def test_a_rank_that_strays_is_an_error_on_every_rank(stray, message):
    def body(rank):
        _, (model, optimizer) = pair()
        loss_of(model, batches()[0]).backward()

        def finish_the_step():
            if rank == 1:
                stray(model, optimizer)
            optimizer.step()

        with pytest.raises(RuntimeError, match=message):
            finish_the_step()

    spawn(body, timeout=60)


def test_a_compiled_step(device):
    def body():
        theirs, (model, optimizer) = pair()
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        assert_same(train(model, optimizer), train(*theirs))

    on_ranks(body, device=device)


def test_a_buffer_that_changes_after_the_step():
    class Shifted(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("shift", torch.zeros(WIDTH))

        def middle(self, x):
            return super().middle(x + self.shift)

    def body(rank):
        theirs, ours = pair(Shifted)
        for module, optimizer in (theirs[0].module, theirs[1]), ours:
            optimizer.register_step_post_hook(lambda *_, shift=module.shift: shift.add_(torch.arange(WIDTH) * rank))
        assert_same(train(*ours), train(*theirs))
        assert b"lightning_zero" not in pickle.dumps(list(ours[0]._forward_pre_hooks.values()))
        if rank == 0:
            assert_same(copy.deepcopy(ours[0])(torch.ones(6)), theirs[0].module(torch.ones(6)))

    on_ranks(body)


def test_several_optimizers(device):
    def body():
        def both(parameters):
            parameters = list(parameters)
            return [
                getattr(torch.optim, "Muon", torch.optim.Adafactor)([p for p in parameters if p.ndim == 2]),
                blunt_adam(p for p in parameters if p.ndim < 2),
            ]

        results = []
        for model, optimizers in pair(optimizer=both):
            for batch in batches():
                model.zero_grad()
                loss_of(model, batch).backward()
                for optimizer in optimizers:
                    optimizer.step()
            results.append([list(model.parameters()), [optimizer.state_dict() for optimizer in optimizers]])
        assert_same(*results)

    on_ranks(body, device=device)


def test_nested_backward_passes_reduce_once():
    class Recomputed(Net):
        def forward(self, x):
            x = self.first(x)
            for layer in self.layers:
                x = checkpoint(layer, x, use_reentrant=True)
            return x

    with mock_backend() as record:
        model = Recomputed()
        model.last.requires_grad_(False)
        shard(model, momentum_sgd(model.parameters()))
        model(batches()[0][0]).sum().backward()
    assert record.names.count("reduce_scatter") == 1


def test_a_second_gradient_that_the_first_pass_did_not_have_is_named():
    with mock_backend():
        model = nn.Linear(2, 2)
        shard(model, momentum_sgd(model.parameters()))
        x = torch.ones(2, requires_grad=True)
        checkpoint(model, x, use_reentrant=True).sum().backward()
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            checkpoint(model, checkpoint(model, x, use_reentrant=True), use_reentrant=True).sum().backward()


def test_training_goes_on_after_a_backward_that_failed_on_every_rank():
    def body():
        theirs, (model, optimizer) = pair()
        for _ in range(2):
            with model.first.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
                loss_of(model, batches()[0]).backward()
            optimizer.zero_grad()
            assert_same(train(model, optimizer), train(*theirs))

    on_ranks(body)


def test_buffers_follow_rank_0_and_a_forward_alone_does_not_wait():
    def body(rank):
        theirs, ours = pair(lambda: Net(lambda: nn.BatchNorm1d(WIDTH)))
        for model, optimizer in theirs, ours:
            train(model, optimizer)
            model.eval()
        x = batches()[0][0]
        with torch.no_grad():
            if rank == 0:
                ours[0](x)
            assert_same(ours[0](x), theirs[0](x))

    on_ranks(body)


def test_grad_scaler(device):
    def body(rank):
        results = []
        for model, optimizer in pair():
            scaler = torch.amp.GradScaler(device)
            for step, batch in enumerate(batches()):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, batch) * (torch.inf if (rank, step) == (1, 1) else 1)).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
            results.append([list(model.parameters()), scaler.get_scale()])
        assert_same(*results)

    on_ranks(body, device=device)


def test_reduce_dtype(device):
    def body():
        for stage, dtype in (1, torch.bfloat16), (2, "float16"):
            theirs, ours = pair(stage=stage, reduce_dtype=dtype)
            actual, expected = train(*ours)[0], train(*theirs)[0]
            assert_same(actual, expected, 2e-3)
            assert not torch.equal(actual["last.weight"], expected["last.weight"])

    on_ranks(body, device=device)


class Unheard(torch.optim.Optimizer):
    """Assigns to `.data`, as older optimizers do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            trace = self.state[p].setdefault("trace", torch.zeros_like(p)).mul_(0.5).add_(p.grad)
            p.data = p.data - self.param_groups[0]["lr"] * trace


def test_an_unknown_optimizer_is_sharded_only_on_the_users_word():
    def body(rank):
        warns = pytest.warns(UserWarning, match="Unheard.*optimizer_kind") if rank == 0 else contextlib.nullcontext()
        with warns:
            unsharded = pair(optimizer=Unheard)
        shares = []
        for theirs, ours in unsharded, pair(optimizer=Unheard, optimizer_kind="elementwise"):
            assert_same(train(*ours), train(*theirs))
            shares.append(sum(entry["trace"].numel() for entry in ours[1].state.values()))
        return shares

    total = sum(p.numel() for p in Net().parameters())
    assert [sum(shares) for shares in zip(*on_ranks(body), strict=True)] == [2 * total, total]


def test_optimizer_state_dict_on_rank_0_alone_is_an_error_and_not_a_hang():
    def body(rank):
        _, (_, optimizer) = pair()
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"rank 1 went on without it.*on every rank.*:\d+, in `body`"):
                optimizer.state_dict()
        dist.barrier()
        assert optimizer.state_dict()["state"] == {}

    spawn(body)


def test_a_failed_optimizer_load_changes_nothing():
    def body():
        _, (model, optimizer) = pair(optimizer=blunt_adam)
        before = train(model, optimizer)[1]
        wrong = copy.deepcopy(before)
        wrong["state"][15]["exp_avg"] = torch.zeros(4)
        for state in wrong, momentum_sgd(model.parameters()).state_dict():
            with pytest.raises(ValueError, match="The saved"):
                optimizer.load_state_dict(state)
        assert_same(optimizer.state_dict(), before, 0)

    on_ranks(body)


def test_models_are_freed_and_their_process_groups_reused():
    def body():
        counts = []
        for _ in range(3):
            model = Net()
            optimizer = shard(model, momentum_sgd(model.parameters()))[1]
            loss_of(model, batches()[0]).backward()
            optimizer.step()
            weight = weakref.ref(model.first.weight)
            del model, optimizer
            deadline = time.monotonic() + 10  # the step's all-gather holds the weights until it has ended
            while weight() is not None and time.monotonic() < deadline:
                gc.collect()
            assert weight() is None
            counts.append(dist.get_pg_count())
        assert len(set(counts)) == 1

    spawn(body)


def test_placement():
    assert placement(torch.ones(1)).replica_size == 1
    with mock_backend(world_size=4):
        where = placement(nn.Linear(2, 2).weight)
        assert (where.split_dim, where.split_size, where.replica_size, where.replica_group.size()) == (None, 1, 4, 4)
    with pytest.raises(TypeError, match="takes a parameter"):
        placement(nn.Linear(2, 2))


def test_full_state_dict_is_a_copy_that_keeps_ties():
    model = Net()
    model.layers[1].linear.weight = model.layers[0].linear.weight
    state = full_state_dict(torch.compile(model))
    assert_same(state, model.state_dict(), 0)
    assert state["layers.1.linear.weight"] is state["layers.0.linear.weight"]
    assert state["first.weight"].data_ptr() != model.first.weight.data_ptr()


def test_bad_input():
    model = Net()
    optimizer = momentum_sgd(model.parameters())

    def refused(message, *args, **kwargs):
        with pytest.raises(ValueError, match=message):
            shard(*args, **kwargs)

    refused("init_process_group", model, optimizer)
    with mock_backend():
        refused("`stage` must be", model, optimizer, stage=7)
        refused("Module first", optimizer, model)
        refused("build it first", model, torch.optim.SGD)
        refused("none of the model's parameters", Net(), optimizer)
        with pytest.raises(ValueError, match="passed to shard"):
            no_sync(model)
        shard(model, optimizer)
        refused("sharded already", model, optimizer)
        refused("nn.ModuleList", model.first, optimizer)
