import os
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from pytorch_lightning.trainer.states import TrainerFn
from pytorch_lightning.utilities import rank_zero_only

from lightning_zero.testing import BoringModel, mock_backend

# Their names before torch 2.13 end in "tensor".
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def floats(count):
    return torch.zeros(count)


@pytest.mark.parametrize(
    ("collective", "name", "numel"),
    [
        (lambda: dist.all_reduce(floats(3), async_op=True).wait(), "all_reduce", 3),
        (lambda: dist.group.WORLD.allreduce_coalesced([floats(3), floats(2)]), "all_reduce", 5),
        (lambda: dist.reduce(floats(3), 0), "reduce", 3),
        (lambda: dist.broadcast(floats(3), 0), "broadcast", 3),
        (lambda: dist._broadcast_coalesced(dist.group.WORLD, [floats(3), floats(2)], 1024, 0), "broadcast", 5),
        (lambda: reduce_scatter_single(floats(3), floats(6)), "reduce_scatter", 6),
        (lambda: dist.reduce_scatter(floats(3), [floats(3), floats(3)]), "reduce_scatter", 6),
        (lambda: dist.group.WORLD.reduce_scatter_tensor_coalesced([floats(3)], [floats(6)]), "reduce_scatter", 6),
        (lambda: all_gather_single(floats(6), floats(3)), "all_gather", 6),
        (lambda: dist.all_gather([floats(3), floats(3)], floats(3)), "all_gather", 6),
        (lambda: dist.group.WORLD.allgather_coalesced([[floats(3)], [floats(3)]], [floats(3)]), "all_gather", 6),
        (lambda: dist.group.WORLD.allgather_into_tensor_coalesced([floats(6)], [floats(3)]), "all_gather", 6),
        (lambda: dist.all_to_all_single(floats(6), floats(6)), "all_to_all", 6),
        (lambda: dist.all_to_all([floats(3), floats(3)], [floats(3), floats(3)]), "all_to_all", 6),
        (lambda: dist.gather(floats(3), dst=0), "gather", 3),
        (lambda: dist.scatter(floats(3), src=0), "scatter", 3),
        (lambda: dist.isend(floats(3), 0).wait(), "send", 3),
        (lambda: dist.irecv(floats(3), 0).wait(), "recv", 3),
        (lambda: dist.all_reduce(floats(3), group=dist.new_group()), "all_reduce", 3),
        (lambda: dist.all_reduce(floats(3), group=dist.new_group([0, 1], backend="gloo")), "all_reduce", 3),
        (dist.barrier, "barrier", 0),
    ],
)
def test_records_each_collective(collective, name, numel):
    with mock_backend(world_size=2, rank=1) as record:
        collective()
    assert record.collectives == [(name, numel, torch.float32 if numel else None)]


@pytest.mark.parametrize(
    ("collective", "inputs", "outputs"),
    [(reduce_scatter_single, 6, 3), (dist.all_to_all_single, 6, 6), (all_gather_single, 3, 6)],
)
def test_no_output_stays_uninitialized(collective, inputs, outputs):
    output = torch.full((outputs,), torch.nan)
    with mock_backend(world_size=2, rank=1):
        collective(output, torch.ones(inputs))
    assert output.tolist() == [1.0] * outputs


@pytest.mark.parametrize(("collective", "rows"), [(reduce_scatter_single, 2), (dist.all_to_all_single, 4)])
def test_tensors_need_not_be_contiguous(collective, rows):
    output = torch.full((3, rows), torch.nan).t()
    with mock_backend(world_size=2, rank=1):
        collective(output, torch.ones(3, 4).t())
    assert output.tolist() == [[1.0] * 3] * rows


def test_records_from_hooks_threads_and_inference_mode():
    weight = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    weight.register_post_accumulate_grad_hook(lambda parameter: dist.all_reduce(parameter.grad))
    with mock_backend() as record:
        weight.sum().backward()
        thread = threading.Thread(target=dist.barrier)
        thread.start()
        thread.join()
        with torch.inference_mode():
            dist.broadcast(floats(1), 0)
    assert record.names == ["all_reduce", "barrier", "broadcast"]
    assert record.collectives[0].dtype == torch.bfloat16


def test_strategy_hooks_run_in_one_process():
    with mock_backend(world_size=4, rank=3) as record:
        trainer = Trainer(strategy="ddp", accelerator="cpu", devices=4, logger=False)
        trainer.state.fn = TrainerFn.FITTING
        strategy, model = trainer.strategy, BoringModel()
        model.trainer = trainer
        strategy.connect(model)
        strategy.setup_optimizers(trainer)
        strategy.configure_ddp()
        assert (strategy.global_rank, strategy.world_size) == (3, 4)
        assert ("broadcast", 66, torch.float32) in record.collectives
        record.clear()
        strategy.training_step(torch.ones(1, 32), 0)["loss"].backward()
        assert record.collectives == [("all_reduce", 66, torch.float32)]


@pytest.mark.parametrize("rank", [0, 1])
def test_fit_launches_nothing(rank, monkeypatch, tmp_path):
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **kwargs: pytest.fail("launched a process"))
    with mock_backend(world_size=2, rank=rank) as record:
        trainer = Trainer(strategy="ddp", accelerator="cpu", devices=2, max_steps=3, default_root_dir=tmp_path)
        trainer.fit(BoringModel())
    assert record.collectives.count(("all_reduce", 66, torch.float32)) == 3


def process_state():
    return dict(os.environ), rank_zero_only.rank, sys.excepthook, dist.is_initialized(), dist.broadcast_object_list


def test_leaves_nothing_behind_after_an_exception():
    before = process_state()
    with pytest.raises(KeyError), mock_backend(world_size=2, rank=1) as earlier:
        raise KeyError
    assert process_state() == before
    with mock_backend(world_size=3) as later:
        dist.barrier()
    assert (earlier.names, later.names) == ([], ["barrier"])


def test_refuses_a_wrong_rank_and_nesting():
    with pytest.raises(ValueError, match="from 0 to 1"), mock_backend(world_size=2, rank=2):
        pass
    with mock_backend():
        with pytest.raises(RuntimeError, match="while a process group exists"), mock_backend():
            pass
        assert dist.is_initialized()


@pytest.mark.parametrize("rank", [0, 1])
def test_zero_uses_the_collectives_started(rank):
    with mock_backend(world_size=2, rank=rank) as record:
        Trainer(strategy="zero2", accelerator="cpu", devices=2, max_steps=2, barebones=True).fit(BoringModel())
    assert record.names.count("reduce_scatter") == 2
