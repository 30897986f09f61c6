"""Fabric's strategies: their names and arguments, what they shard, and what they refuse."""

import copy
import gc
import importlib
import inspect
import logging
import subprocess
import sys
import weakref
from unittest import mock

import lightning_fabric
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F

import lightning_zero
from lightning_zero import full_state_dict, gathered, no_sync
from lightning_zero.activations.logits import LazyLogits
from lightning_zero.core.grads.sharded_grad import ShardedGrad
from lightning_zero.core.sharded_param import is_sharded
from lightning_zero.fabric import MoEStrategy, ZeroStrategy
from lightning_zero.strategies.fabric.wrapper import _on_device
from lightning_zero.testing import spawn
from tests.fabric.loops import STAGES, ddp, launched, loss_of, saved, train, zero
from tests.fabric.programs import Constants, normalized, set_up
from tests.models import INPUTS, Net, assert_same, batches, momentum_sgd
from tests.parallel.tensor.models import build, tokens
from tests.ranks import on_ranks

NAMES = ["zero1", "zero2", "zero3", "zero2_offload", "zero3_offload", "moe_ep"]


@pytest.fixture(params=["lightning_fabric", "lightning.fabric"])
def namespace(request):
    return pytest.importorskip(request.param).__name__


def test_every_name_and_class_serves_both_namespaces(namespace):
    package = importlib.import_module(namespace)
    for name in NAMES:
        for suffix, launcher in ("", "Subprocess"), ("_spawn", "Multi"), ("_fork", "Multi"), ("_notebook", "Multi"):
            strategy = package.Fabric(accelerator="cpu", devices=2, strategy=name + suffix).strategy
            assert type(strategy) is (MoEStrategy if name == "moe_ep" else ZeroStrategy)
            assert strategy.stage == (2 if name == "moe_ep" else int(name[4]))
            assert launcher in type(strategy.launcher).__name__
            assert type(strategy.launcher).__module__.startswith(f"{namespace}.")
    assert isinstance(package.Fabric(strategy=MoEStrategy(3)).strategy, package.strategies.DDPStrategy)
    with pytest.raises(ValueError, match="python -m lightning_zero plan"):
        package.Fabric(strategy="zero_auto")


def test_each_namespace_trains_and_reports(namespace, device):
    def run(strategy):
        with launched(strategy, importlib.import_module(namespace)) as fabric:
            model, optimizer = set_up(fabric)
            loss_of(fabric, model, batches(1)[0]).backward()
            return train(fabric, model, optimizer), model.state_dict()

    def check():
        expected = run("ddp")
        with mock.patch.object(logging.getLogger(f"{namespace}.strategies.ddp"), "info") as info:
            assert_same(run("zero2"), expected)
        return [call.args[0] for call in info.mock_calls]

    first, second = on_ranks(check, device=device)
    assert first.count("ZeRO stage 2 on 2 ranks: SGD is sharded (elementwise).") == 1
    assert any("optimizer state" in line for line in first)
    assert second == []


def test_the_arguments_are_the_trainers():
    ours, trainers = (inspect.signature(each).parameters for each in (ZeroStrategy, lightning_zero.ZeroStrategy))
    assert ours.keys() ^ trainers.keys() == {"precision", "precision_plugin", "gather_after_run"}
    assert all(ours[name].default == trainers[name].default for name in ours.keys() & trainers.keys())
    for arguments, message in [
        ({"stage": 4}, "`stage` must be"),
        ({"gather_after_run": True}, "has no argument `gather_after_run`"),
        ({"state_dict_type": "full"}, "Use `checkpoint_format`"),
        ({"expert_parallel_size": 0}, "must be a positive integer"),
    ]:
        with pytest.raises(ValueError, match=message):
            MoEStrategy(**arguments)


def test_a_class_for_the_wrong_front_end_names_the_right_one():
    with pytest.raises(ValueError, match=r"for Fabric from lightning_zero\.fabric"):
        lightning_fabric.Fabric(strategy=lightning_zero.ZeroStrategy())
    with pytest.raises(ValueError, match="for a Trainer, import from lightning_zero"):
        pl.Trainer(strategy=ZeroStrategy())


def test_each_stage_shards_what_it_should(device):
    def check(stage):
        with launched(zero(stage)) as fabric:
            model = fabric.setup(Net())
            first = fabric.setup_optimizers(momentum_sgd(model.layers.parameters()))
            assert [is_sharded(p) for p in model.parameters()] == [stage == 3] * 16  # also while the second is to come
            second = fabric.setup_optimizers(momentum_sgd([*model.first.parameters(), *model.last.parameters()]))
            train(fabric, model, first, second, steps=[0])
            fabric.backward(loss_of(fabric, model, batches(1)[0]))
            assert [type(p.grad) is ShardedGrad for p in model.parameters()] == [stage > 1] * 16
            own = sum(entry["momentum_buffer"].numel() for each in (first, second) for entry in each.state.values())
            assert own < 0.55 * sum(p.numel() for p in model.parameters())

    on_ranks(lambda: list(map(check, STAGES)), device=device)


def test_our_functions_take_fabrics_wrapper():
    def check():
        with launched(ddp()) as fabric:
            reference, optimizer = set_up(fabric, normalized())
            expected = copy.deepcopy(reference.state_dict())
            with fabric.no_backward_sync(reference):
                fabric.backward(loss_of(fabric, reference, batches(1)[0]))
        for stage in 1, 3:
            with launched(zero(stage)) as fabric:
                model, optimizer = set_up(fabric, normalized())
                assert_same(full_state_dict(model), expected, 0)
                with gathered(model), torch.no_grad():
                    if fabric.is_global_zero:
                        assert model.eval()(torch.ones(2, INPUTS)).isfinite().all()
                if stage == 1:
                    with no_sync(model):
                        fabric.backward(loss_of(fabric, model.train(), batches(1)[0]))
                    assert_same([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()], 0)
                with pytest.raises(ValueError, match="sharded already"):
                    lightning_zero.shard(model, optimizer)

    on_ranks(check)


@pytest.mark.parametrize("stage", [2, 3])
def test_masters_start_from_the_float32_weights_and_are_saved(tmp_path, stage, device):
    def check():
        def set_up_late():
            model = fabric.setup(Net())
            return model, fabric.setup_optimizers(momentum_sgd(model.parameters(), lr=1e-3))

        def loss(fabric, model, batch):
            return model(fabric.to_device(batch[0])).square().mean()

        with launched(ddp(), precision="bf16-true") as fabric:
            net = Net()
            masters = [nn.Parameter(fabric.broadcast(p.detach().clone()).to(fabric.device)) for p in net.parameters()]
            model, optimizer = fabric.setup(net), momentum_sgd(masters, lr=1e-3)
            for step in range(4):
                model.zero_grad()
                fabric.backward(loss(fabric, model, batches(1, seed=step)[0]))
                for master, weight in zip(masters, model.parameters(), strict=True):
                    master.grad = weight.grad.float()
                optimizer.step()
                for master, weight in zip(masters, model.parameters(), strict=True):
                    weight.data.copy_(master)
        with launched(zero(stage, master_weights=True), precision="bf16-true") as fabric:
            model, optimizer = set_up_late()
            arguments = {"accumulation": 1, "max_norm": 1e3, "loss": loss}
            train(fabric, model, optimizer, steps=[0, 1], **arguments)
            fabric.save(tmp_path / "half", {"model": model, "optimizer": optimizer})
            model, optimizer = set_up_late()
            fabric.load(tmp_path / "half", {"model": model, "optimizer": optimizer})
            train(fabric, model, optimizer, steps=[2, 3], **arguments)
            actual = optimizer.state_dict()["lightning_zero"]["master_weights"]
        assert_same(actual, {index: each.detach() for index, each in enumerate(masters)}, 1e-6)

    on_ranks(check, device=device)


def test_empty_init_at_stage_3_initializes_what_nothing_has_written(device):
    def check():
        with launched("zero3") as fabric:
            with fabric.init_module(empty_init=True):
                nets = Constants(), Constants()
            nets[0].last.reset_parameters = lambda: nn.init.ones_(nets[0].last.weight) + nets[0].last.bias.zero_()[0]
            nets[0].first.weight.data.fill_(2)
            before = torch.get_rng_state()
            first, second = (full_state_dict(fabric.setup(net)) for net in nets)
            assert torch.equal(torch.get_rng_state(), before)
            assert first["last.weight"].eq(1).all()
            assert first["first.weight"].eq(2).all()
            assert first["scale"].eq(0.5).all()
            assert first.pop("shift").isnan().any()  # its module has no initializer, so it waits for a checkpoint
            weights = first["layers.0.linear.weight"], second["layers.0.linear.weight"]
            assert all(0.1 < each.std() < 0.3 for each in weights)
            assert not torch.equal(*weights)
            return first

    assert_same(*on_ranks(check, device=device), 0)


def test_a_model_on_the_meta_device_takes_a_checkpoint_before_or_after_its_setup(tmp_path, device):
    def check():
        with launched("zero3") as fabric:
            expected = saved(fabric, tmp_path, {"model": fabric.setup(Net())})["model"]
            with torch.device("meta"):
                early, late, refused = Net(), Net(), Net()
            fabric.load(tmp_path / "saved.ckpt", {"model": early})
            early, late = set_up(fabric, early)[0], set_up(fabric, late)[0]
            fabric.load(tmp_path / "saved.ckpt", {"model": late})
            assert_same([full_state_dict(early), full_state_dict(late)], [expected] * 2, 0)
        with launched("zero2") as fabric, pytest.raises(ValueError, match=r"meta device.*stage 3"):
            fabric.setup(refused)

    on_ranks(check, device=device)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_chunked_loss_computes_no_logits(precision):
    def run(strategy):
        with launched(strategy, precision=precision) as fabric:
            model, optimizer = set_up(fabric, build("llama"))
            batch = tokens(2, fabric.global_rank)
            output = model(batch, labels=batch)
            assert isinstance(output.logits, LazyLogits) == (strategy != "ddp")
            logits = output.logits.detach()
            fabric.backward(output.loss)
            optimizer.step()
            return output.loss, logits, model.state_dict()

    tolerance = 1e-5 if precision == "32-true" else 2e-3  # chunks round their gradients to bfloat16 one by one
    on_ranks(lambda: assert_same(run(ZeroStrategy(3, chunked_loss=True)), run("ddp"), tolerance))


def test_a_compiled_model_is_traced_and_gives_ddps_result(tmp_path, device):
    def run(strategy, fullgraph=False):
        graphs = []
        torch.compiler.reset()
        with launched(strategy) as fabric:
            backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
            model, optimizer = set_up(fabric, torch.compile(Net(depth=1), backend=backend, fullgraph=fullgraph))
            result = train(fabric, model, optimizer), saved(fabric, tmp_path, {"model": model})
            assert 1 <= len(graphs) <= 5
            assert any(node.target is F.linear for graph in graphs for node in graph.graph.nodes)
            if not fullgraph:  # which "ddp" refuses, and so does a copy
                model = copy.deepcopy(model)
                result += train(fabric, model, momentum_sgd(model.parameters()), steps=[0]), model.state_dict()
        return result

    def check():
        expected = run(ddp())
        assert_same(run(zero(2), fullgraph=True), expected[:2])
        assert_same(run(zero(3)), expected)
        assert_same(run(zero(3, activation_checkpointing=True)), expected)

    on_ranks(check, device=device)


def test_what_cannot_be_ddps_is_refused(device):
    def check():
        with launched("zero2") as fabric:
            model, optimizer = set_up(fabric)
            with pytest.raises(ValueError, match=r"`0\.weight` also belongs to a model.*deepcopy"):
                fabric.setup(nn.Sequential(model.last))
            fabric.backward(loss_of(fabric, model.module, batches(1)[0]))
            with pytest.raises(RuntimeError, match=r"call the model that `fabric\.setup` has returned"):
                optimizer.step()
        with launched("zero2_offload") as fabric:
            models = nn.ModuleList([fabric.setup(Net()), fabric.setup(Net())])
            with pytest.raises(ValueError, match="2 models that were set up separately"):
                fabric.setup_optimizers(momentum_sgd(models.parameters()))

    on_ranks(check, device=device)


def test_a_step_after_which_ddps_replicas_would_drift_is_refused(device):
    def second_backward(fabric, model, x):
        output = model(x)
        fabric.backward(output.mean(), retain_graph=True)
        fabric.backward(output.std())

    def two_forward_passes_first(fabric, model, x):
        for output in model(x), model(x + 1):
            fabric.backward(output.std())

    def through_the_module(fabric, model, x):
        fabric.backward(model(x).std())
        fabric.backward(model.module(x).mean())

    def through_the_module_on_rank_0(fabric, model, x):
        fabric.backward(model(x).std())
        if fabric.is_global_zero:
            fabric.backward(model.module(x).mean())

    def a_leftover_micro_batch(fabric, model, x):
        with fabric.no_backward_sync(model):
            fabric.backward(model(x).std())

    def check():
        everywhere = second_backward, two_forward_passes_first, through_the_module, a_leftover_micro_batch
        for stage in STAGES:
            # On a GPU only rank 0 would learn of it in this step.
            alone = [through_the_module_on_rank_0] * (stage < 3 and device == "cpu")
            with launched(zero(stage)) as fabric:
                for passes in *everywhere, *alone:
                    model, optimizer = set_up(fabric, Net(depth=1))
                    passes(fabric, model, fabric.to_device(batches(1)[0][0]))
                    with pytest.raises(RuntimeError, match="gradients that differ between ranks"):
                        optimizer.step()

    on_ranks(check, device=device)


def test_inputs_and_other_modules_go_to_the_device_as_under_ddp():
    def check():
        with launched("zero3") as fabric, mock.patch.object(nn.Module, "to", autospec=True) as move:
            move.side_effect = lambda module, *_: was_sharded.append(is_sharded(module.weight))
            was_sharded = []
            fabric.setup(nn.Linear(2, 2))
            fabric.to_device(nn.Linear(2, 2))
        return was_sharded

    assert on_ranks(check) == [[True, False]] * 2
    (x,), named = _on_device(((torch.ones(1),), {"mask": [torch.ones(1)], "flag": True}), torch.device("meta"))
    assert (x.is_meta, named["mask"][0].is_meta, named["flag"]) == (True, True, True)


def test_a_model_that_is_dropped_is_freed(device):
    def check():
        for stage in STAGES:
            with launched(zero(stage)) as fabric:
                model, optimizer = set_up(fabric)
                train(fabric, model, optimizer, steps=[0])
                references = weakref.ref(model.first.weight), weakref.ref(optimizer.optimizer)
                del model, optimizer
                train(fabric, *set_up(fabric), steps=[0])
                for _ in range(3):  # a model, then its engine
                    gc.collect()
                assert [each() for each in references] == [None, None]

    on_ranks(check, device=device)


@pytest.mark.slow
def test_a_copy_with_buffers_that_one_rank_evaluates_is_an_error():
    def check():
        with launched("zero2") as fabric:
            best = copy.deepcopy(fabric.setup(normalized())).eval()
            if fabric.is_global_zero:
                best(torch.ones(2, INPUTS))
            fabric.barrier()

    with pytest.raises(Exception, match="broadcasts the model's buffers"):
        spawn(check, timeout=60)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "others"), [(2, "train"), (3, "train"), (1, "wait")])
def test_a_save_on_one_rank_is_an_error(tmp_path, stage, others):
    def check():
        with launched(zero(stage)) as fabric:
            model, optimizer = set_up(fabric)
            if fabric.is_global_zero:
                fabric.save(tmp_path / "file", {"model": model})
            train(fabric, model, optimizer) if others == "train" else fabric.barrier()

    with pytest.raises(Exception, match=r"`fabric\.save\(\)`"):
        spawn(check, timeout=60)


PROGRAM = """
import sys, torch, lightning_zero
from {} import Fabric

def main(fabric, net):
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.5))
    fabric.backward(model(torch.full((1, 2), 1.0 + 2 * fabric.global_rank)).sum())
    optimizer.step()
    return model.state_dict()["weight"].tolist()

if __name__ == "__main__":
    net = torch.nn.Linear(2, 1, bias=False)
    net.weight.data.zero_()
    for name in sys.argv[1:]:
        fabric = Fabric(accelerator="cpu", devices=2, strategy=name)
        fabric.print(fabric.launch(main, net))
"""


@pytest.mark.slow
def test_fabrics_own_launchers(tmp_path):
    pytest.importorskip("lightning")
    (tmp_path / "train.py").write_text(PROGRAM.format("lightning"))
    command = [sys.executable, "train.py", "zero3_fork", "zero2_spawn"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.stdout.split("\n")[-3:] == ["[[-1.0, -1.0]]"] * 2 + [""], run.stderr
