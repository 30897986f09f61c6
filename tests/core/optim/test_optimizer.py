"""Unusual optimizers: odd classes, wrappers and closures, and the warnings for what stays unsharded."""

import abc
import copy
import re
import warnings
from functools import partial
from types import SimpleNamespace
from typing import Generic, TypeVar

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, SGD, Optimizer

from lightning_zero import ZeroStrategy, full_state_dict, shard
from lightning_zero.core.optim.optimizer import ShardedOptimizer
from lightning_zero.testing import mock_backend
from tests.models import Module, Net, assert_same, batches, blunt_adam, loss_of, momentum_sgd, quiet_trainer
from tests.ranks import on_ranks


def train(model, optimizer):
    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, batch)).backward()
        return loss

    for batch in batches(3):  # noqa: B007
        optimizer.step(closure)


# Class layouts


class Meta(type):
    pass


class Registered(SGD):
    def __init_subclass__(cls, *, key):
        cls.key = key


class Empty:
    __slots__ = ()


class Slotted:
    __slots__ = ("value",)


def odd_classes():
    class OwnSlots(abc.ABC, SGD):
        __slots__ = ("value",)

    class WithMetaclass(Empty, SGD, metaclass=Meta):
        pass

    class WithKeyword(Registered, key="mine"):
        pass

    class Parametrized(Generic[TypeVar("T")], SGD):
        pass

    mixed = [(abc.ABC, SGD), (SGD, abc.ABC), (Slotted, SGD), (SGD, Slotted), (type("Plain", (), {}), SGD)]
    return [OwnSlots, WithMetaclass, WithKeyword, Parametrized, *(type("Mixed", bases, {}) for bases in mixed)]


def test_every_class_layout_is_sharded():
    def body():
        torch.manual_seed(0)
        start = Net(depth=1)
        reference = copy.deepcopy(start)
        train(DistributedDataParallel(reference), theirs := SGD(reference.parameters(), 0.05, 0.8))
        for cls in odd_classes():
            model = copy.deepcopy(start)
            _, ours = shard(model, cls(model.parameters(), 0.05, 0.8))
            assert isinstance(ours, ShardedOptimizer)
            assert isinstance(ours, cls)
            assert type(ours).__name__ == cls.__name__
            train(model, ours)
            assert_same([full_state_dict(model), ours.state_dict()], [reference.state_dict(), theirs.state_dict()])
            assert type(copy.deepcopy(ours)) is cls

    on_ranks(body)


# Wrappers


class Bare(Optimizer):
    """Delegates to one optimizer for the matrices and one for the rest, and skips `Optimizer.__init__`."""

    def __init__(self, parameters):
        parameters = list(parameters)
        matrices, rest = ([p for p in parameters if (p.ndim == 2) == wanted] for wanted in (True, False))
        self.inner = [momentum_sgd(matrices), blunt_adam(rest)]

    def __getattr__(self, name):
        if name == "param_groups":
            return [group for each in self.inner for group in each.param_groups]
        raise AttributeError(name)

    def zero_grad(self):
        for each in self.inner:
            each.zero_grad()

    def step(self, closure):
        loss = closure()
        for each in self.inner:
            each.step()
        return loss

    def state_dict(self):
        return {"inner": [each.state_dict() for each in self.inner]}

    def load_state_dict(self, saved):
        for each, own in zip(self.inner, saved["inner"], strict=True):
            each.load_state_dict(own)


class WithProperties(Bare):
    state = property(lambda self: {p: entry for each in self.inner for p, entry in each.state.items()})
    defaults = property(lambda self: {})


class Initialized(Bare):
    def __init__(self, parameters):
        Bare.__init__(self, parameters := list(parameters))
        Optimizer.__init__(self, parameters, {})


class Hidden(Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters := list(parameters), {})
        self.helper = SimpleNamespace(inner=momentum_sgd(parameters))

    def step(self, closure=None):
        return self.helper.inner.step(closure)


def lookahead(parameters):
    from pytorch_optimizer import Lookahead

    return Lookahead(momentum_sgd(parameters), k=2)


@pytest.mark.parametrize(
    ("build", "stage"), [(Bare, 3), (WithProperties, 2), (Initialized, 1), (Initialized, 3), (lookahead, 2)]
)
def test_a_wrapper_gives_ddps_result_whatever_kind_is_stated(build, stage):
    def body():
        torch.manual_seed(0)
        model = copy.deepcopy(reference := Net(depth=1))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            _, ours = shard(model, build(model.parameters()), stage, optimizer_kind="elementwise")
        train(DistributedDataParallel(reference), theirs := build(reference.parameters()))
        train(model, ours)
        assert_same([full_state_dict(model), ours.state_dict()], [reference.state_dict(), theirs.state_dict()])
        return [str(each.message) for each in caught]

    if build is lookahead:
        pytest.importorskip("pytorch_optimizer")
    (message,), on_rank_1 = on_ranks(body)
    assert re.match(f"(?i){build.__name__} wraps .*SGD, so it runs unsharded.* is ignored", message)
    assert not on_rank_1


def test_a_trainer_resumes_a_wrapper(tmp_path):
    def fit(strategy, epochs, **arguments):
        torch.manual_seed(0)
        trainer = quiet_trainer(strategy, max_epochs=epochs)
        trainer.fit(module := Module(Net(depth=1), WithProperties), **arguments)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module.state_dict(), trainer.optimizers[0].state_dict()

    def body():
        fit(ZeroStrategy(optimizer_kind="tensorwise"), 1)
        assert_same(fit(ZeroStrategy(3, optimizer_kind="tensorwise"), 2, ckpt_path=tmp_path / "1.ckpt"), fit("ddp", 2))

    on_ranks(body)


def test_a_strategy_cannot_force_a_kind_on_a_wrapper():
    class Forces(ZeroStrategy):
        def classify_optimizer(self, optimizer):
            return "elementwise"

    def body():
        with pytest.raises(Exception, match="Initialized wraps AdamW and SGD, so it cannot be sharded"):
            quiet_trainer(Forces()).fit(Module(optimizer=Initialized))

    on_ranks(body)


# What only a step shows


class Twice(SGD):
    def step(self, closure):
        closure()
        return super().step(closure)


class Ahead(SGD):
    def step(self, closure):
        with torch.no_grad():
            for parameter in self.param_groups[0]["params"]:
                parameter.mul_(1.1)
        return super().step(closure)


@pytest.mark.parametrize(
    ("cls", "deed"),
    [(Twice, "closure a second time"), (Ahead, "before it called its closure"), (Hidden, "steps an inner SGD")],
)
def test_a_step_that_shards_cannot_serve_is_refused(cls, deed):
    def body():
        model = Net(depth=1)
        _, optimizer = shard(model, cls(model.parameters()), optimizer_kind="elementwise")
        with pytest.raises(RuntimeError, match=f'{cls.__name__} cannot be sharded.*{deed}.*optimizer_kind="global"'):
            train(model, optimizer)
        model = Net(depth=1)
        train(*shard(model, cls(model.parameters()), optimizer_kind="global"))

    on_ranks(body)


# Warnings


def replaced_step(parameters):
    optimizer = SGD(parameters)
    optimizer.step = partial(optimizer.step)
    return optimizer


def warnings_of(model, optimizers, world_size=2, **arguments):
    with mock_backend(world_size=world_size), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shard(model, optimizers, **arguments)
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("builders", "stated", "expected"),
    [
        ([SGD], None, None),
        ([SGD], "elementwise", None),
        ([SGD], "global", None),
        ([SGD], "tensorwise", '"tensorwise"` is ignored, since SGD is known to be "elementwise"'),
        ([SGD, Twice], "tensorwise", None),
        ([LBFGS], None, "Nothing is sharded, since LBFGS .* runs its closure"),
        ([LBFGS], "elementwise", "is ignored, since LBFGS .* Nothing is sharded"),
        ([LBFGS], "global", None),
        ([LBFGS, SGD], None, None),
        ([LBFGS, SGD], "elementwise", "is ignored, since LBFGS"),
        ([Twice], None, "does not know the optimizer Twice"),
        ([replaced_step], "elementwise", 'was replaced on the instance.*"elementwise"` is ignored'),
        ([replaced_step], "global", None),
    ],
)
def test_what_has_no_effect_gets_one_warning(builders, stated, expected):
    model = Net()
    parameters = list(model.parameters())
    optimizers = [build(parameters[index :: len(builders)]) for index, build in enumerate(builders)]
    messages = warnings_of(model, optimizers, optimizer_kind=stated)
    assert len(messages) == (expected is not None), messages
    assert all(re.search(expected, message) for message in messages), messages


def test_nothing_to_shard_is_news_only_on_several_ranks():
    model = nn.Embedding(4, 4, sparse=True)
    (message,) = warnings_of(model, SGD(model.parameters()))
    assert "Nothing is sharded, since the parameters are sparse" in message
    model = Net()
    assert not warnings_of(model, LBFGS(model.parameters()), world_size=1)
