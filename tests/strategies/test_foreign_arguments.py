"""Every argument of Lightning's and torch's own sharding gets an answer, which the manual has too."""

import inspect
from pathlib import Path

import pytest
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from lightning_zero import BaguaStrategy, MoEStrategy, ZeroStrategy
from lightning_zero.algorithms.catalog import ALGORITHMS

# `FSDPStrategy` passes its other arguments on to `FullyShardedDataParallel`.
OTHERS = DDPStrategy, DeepSpeedStrategy, FSDPStrategy, FullyShardedDataParallel, ModelParallelStrategy, fully_shard


def arguments_of(*functions):
    return {name for function in functions for name in inspect.signature(function).parameters} - {"module", "kwargs"}


@pytest.mark.parametrize("strategy", [ZeroStrategy, MoEStrategy, BaguaStrategy])
def test_each_is_answered(strategy):
    foreign = arguments_of(*OTHERS) - arguments_of(ZeroStrategy if strategy is MoEStrategy else strategy)
    assert len(foreign) > 60
    for name in foreign:
        with pytest.raises(MisconfigurationException, match=f"^{strategy.__name__} has no argument `{name}`") as error:
            strategy(**{name: None})
        assert "Its arguments are" not in str(error.value)


def test_the_manual_has_each():
    page = (Path(__file__).parents[2] / "docs" / "moving.md").read_text()
    foreign = arguments_of(*OTHERS) - arguments_of(ZeroStrategy)
    assert [name for name in foreign if f"`{name}`" not in page and f"`{name}=" not in page] == []


@pytest.mark.parametrize(
    ("strategy", "arguments", "message"),
    [
        (ZeroStrategy, {"cpu_offload": True}, 'offload_parameters=True`, which is "zero3_offload"'),
        (ZeroStrategy, {"activation_checkpointing_policy": set()}, "Use `activation_checkpointing=True`"),
        (ZeroStrategy, {"expert_parallel_size": 2}, "Use `MoEStrategy"),
        (MoEStrategy, {"auto_wrap_policy": set(), "state_dict_type": "full"}, r"`units=.*\n.*`checkpoint_format`"),
        (BaguaStrategy, {"offload_optimizer": True}, "needs `ZeroStrategy`. It has the same name"),
        (BaguaStrategy, {"stage": 2}, "full replicas, so this needs `ZeroStrategy`"),
        (BaguaStrategy, {"algorithm": ALGORITHMS["bytegrad"](), "bucket_cap_mb": 5}, r"`\. It is called `bucket_size"),
    ],
)
def test_the_answer(strategy, arguments, message):
    with pytest.raises(MisconfigurationException, match=message):
        strategy(**arguments)


def test_an_algorithm_keeps_an_argument_that_deepspeed_has_too():
    class Named(ALGORITHMS["bytegrad"]):
        def __init__(self, block_size):
            super().__init__()
            self.block_size = block_size

    class Open(Named):
        def __init__(self, **arguments):
            super().__init__(**arguments)

    assert [BaguaStrategy(cls, block_size=7).algorithm.block_size for cls in (Named, Open)] == [7, 7]
