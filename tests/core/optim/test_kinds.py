"""Checks each claim of the table against the real classes. Missing packages are skipped.

Every option is tried on the pieces that ranks would hold, in one process. Real ranks then train beside DDP.
"""

import copy
import importlib
import inspect

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_zero import full_state_dict, shard
from lightning_zero._private_torch import without_step_hooks
from lightning_zero.core.optim.kinds import KNOWN_OPTIMIZERS, classify
from tests.models import TINY_BUCKET_MB, Net, assert_same, batches, loss_of, rank_device
from tests.ranks import on_ranks

# Where importing the package alone does not define all of its optimizers.
MODULES = {
    "deepspeed": ["deepspeed.ops.adam", "deepspeed.ops.lamb"],
    "timm": ["timm.optim"],
    "torch": ["torch.distributed.optim"],
    "torchao": ["torchao.optim"],
    "transformers": ["transformers.optimization"],
}
NUMERIC_OPTIONS = {"weight_decay": 0.1, "momentum": 0.9, "beta1": 0.9, "precondition_frequency": 2, "warmup_steps": 3}
HIDDEN_SWITCHES = {"pytorch_optimizer": ["adanorm", "cautious", "use_gc", "stable_adamw", "adam_debias"]}
NEED_A_GPU_OR_A_GRAPH = {"capturable", "differentiable", "use_triton"}
QUANTIZED = "bitsandbytes", "torchao"  # their entries name base classes, and `test_quantized_state.py` covers them
SHARDED = [key for key, kind in KNOWN_OPTIMIZERS.items() if kind != "global" and key[0] not in QUANTIZED]
SHAPES = [(6, 4), (3, 5), (7,), (2, 2)]


def subclasses(base):
    return {base}.union(*map(subclasses, base.__subclasses__()))


def classes_named(package, name):
    pytest.importorskip(package)
    for module in MODULES.get(package, []):
        importlib.import_module(module)
    if (package, name) == ("torch", "Muon") and not hasattr(torch.optim, name):
        pytest.skip("Muon came with torch 2.9")
    classes = [
        found
        for found in subclasses(torch.optim.Optimizer)
        if (found.__module__.partition(".")[0], found.__name__) == (package, name)
        # A sharded optimizer's class borrows its name and module.
        and getattr(inspect.getmodule(found), name, None) is found
    ]
    assert classes
    return classes


def option_sets(optimizer_class):
    """The defaults, then all numeric options together, then each switch flipped on top of those."""
    parameters = inspect.signature(optimizer_class).parameters
    numeric = {name: value for name, value in NUMERIC_OPTIONS.items() if name in parameters}
    switches = {
        name: not parameter.default
        for name, parameter in parameters.items()
        if (isinstance(parameter.default, bool) or name in ("foreach", "fused")) and name not in NEED_A_GPU_OR_A_GRAPH
    }
    switches |= dict.fromkeys(HIDDEN_SWITCHES.get(optimizer_class.__module__.partition(".")[0], []), True)
    # Adafactor wants a learning rate exactly when it has no relative step.
    plain = {} if "relative_step" in parameters else {"lr": 0.01}
    flipped = [{**numeric, name: value} for name, value in switches.items()]
    flipped = [{**options, "lr": 0.01} if "relative_step" in options else options for options in flipped]
    return [{**plain, **options} for options in ({}, numeric, *flipped)]


def set_mode(optimizer, mode):
    getattr(optimizer, mode, lambda: None)()


def whole(tensors):
    return tensors


def slices(start, stop):
    return lambda tensors: [tensor.flatten()[start:stop] for tensor in tensors]


def subset(*indices):
    return lambda tensors: [tensors[index] for index in indices]


PIECES = {
    "elementwise": [slices(0, 1), slices(1, 3), slices(3, None), subset(1)],
    "tensorwise": [subset(0), subset(1, 3), subset()],
}


def train(optimizer_class, options, select):
    """Take steps on `select(tensors)` alone, and return those weights and the group's settings."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(shape[0], shape[-1]) for shape in SHAPES] if optimizer_class.__name__ == "Muon" else SHAPES

    def draw():  # large and unequal, so that a clip by norm or a shared statistic takes effect
        return [torch.randn(shape, generator=generator) * 3**index for index, shape in enumerate(shapes)]

    parameters = [torch.nn.Parameter(weight.clone()) for weight in select(draw())]
    optimizer = optimizer_class([{"params": parameters}], **options)
    (group,) = optimizer.param_groups
    set_mode(optimizer, "train")
    for _ in range(7):
        for parameter, gradient in zip(parameters, select(draw()), strict=True):
            parameter.grad = gradient.to_sparse() if optimizer_class.__name__ == "SparseAdam" else gradient.clone()
        optimizer.step()
    set_mode(optimizer, "eval")
    settings = {key: value for key, value in group.items() if isinstance(value, int | float | torch.Tensor)}
    return [parameter.detach() for parameter in parameters], settings


def assert_separable(optimizer_class, kind):
    defaults, *variants = option_sets(optimizer_class)
    for options in (defaults, *variants):
        try:
            weights, settings = train(optimizer_class, options, whole)
        except (ValueError, RuntimeError):
            if options is defaults:
                raise
            continue  # the optimizer refuses this combination
        for select in PIECES[kind]:
            torch.testing.assert_close(
                train(optimizer_class, options, select),
                (select(weights), settings),
                rtol=1e-6,
                atol=1e-6,
                msg=lambda message, options=options: f"{optimizer_class} with {options}: {message}",
            )


@pytest.mark.parametrize(("package", "name"), SHARDED)
def test_pieces_step_as_the_whole_does(package, name):
    for optimizer_class in classes_named(package, name):
        assert_separable(optimizer_class, KNOWN_OPTIMIZERS[package, name])


def build(optimizer_class, options, model):
    """One group has a single tensor, so under "tensorwise" a rank has nothing of it, and must still count its steps."""
    first, *others = [p for p in model.parameters() if p.ndim == 2 or optimizer_class.__name__ != "Muon"]
    return optimizer_class([{"params": [first]}, {"params": others}], **options)


def take_steps(model, optimizer, seed):
    set_mode(optimizer, "train")
    for batch in batches(3, seed=seed):
        model.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    set_mode(optimizer, "eval")


class AlignedLinear(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight.clone(), self.bias)


def aligned_net():
    """Some builds round a product by its weight's address, and SOAP's eigenvectors amplify that a thousandfold."""
    model = Net(depth=1).to(rank_device())
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = AlignedLinear
    return model


def train_and_resume_beside_ddp(optimizer_class, options, stages):
    """Train at the first stage, and resume from the last state dict at the others, last under offload."""
    torch.manual_seed(0)
    reference = aligned_net()
    wrapped, theirs = DistributedDataParallel(reference), build(optimizer_class, options, reference)
    weights, saved = reference.state_dict(), None
    for stage, offloads in zip(stages, (False, False, True), strict=True):
        model = aligned_net()
        model.load_state_dict(weights)
        size = TINY_BUCKET_MB / 2 if offloads else TINY_BUCKET_MB  # so that windows cut tensors too
        ours = build(optimizer_class, options, model)
        shard(model, ours, stage, bucket_size_mb=size, offload_optimizer=offloads)
        if saved is not None:
            ours.load_state_dict(saved)
        take_steps(wrapped, theirs, seed=stage)
        take_steps(model, ours, seed=stage)
        weights, saved = full_state_dict(model), copy.deepcopy(ours.state_dict())
        assert_same([weights, saved], [dict(reference.state_dict()), theirs.state_dict()], path=f"stage {stage}")
        assert held(ours) < held(theirs)


def held(optimizer):
    return sum(
        value.numel() for entry in optimizer.state.values() for value in entry.values() if torch.is_tensor(value)
    )


@pytest.mark.parametrize(("package", "name"), SHARDED)
def test_ranks_get_ddps_weights_and_state_and_resume(package, name, device):
    for optimizer_class in classes_named(package, name):
        options = option_sets(optimizer_class)[1]
        on_ranks(train_and_resume_beside_ddp, args=(optimizer_class, options, (1, 3, 2)), device=device)


@pytest.mark.parametrize(("package", "name"), sorted(KNOWN_OPTIMIZERS.keys() - SHARDED))
def test_a_global_entry_names_a_real_class(package, name):
    classes_named(package, name)


class GloballyClippedSGD(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()


@pytest.mark.parametrize(
    ("optimizer_class", "kind"), [(torch.optim.Adafactor, "elementwise"), (GloballyClippedSGD, "tensorwise")]
)
def test_the_check_rejects_a_false_claim(optimizer_class, kind):
    with pytest.raises(AssertionError, match="not close"):
        assert_separable(optimizer_class, kind)


def test_kinds_are_spelled_right():
    assert set(KNOWN_OPTIMIZERS.values()) == {"elementwise", "tensorwise", "global"}


def test_a_subclass_that_keeps_step_is_known_before_its_parent_has_an_instance(monkeypatch):
    """torch then gives the subclass a `step` of its own."""
    monkeypatch.setattr(torch.optim.SGD, "step", without_step_hooks(torch.optim.SGD.step))
    subclass = type("Subclass", (torch.optim.SGD,), {})
    assert classify(subclass([torch.zeros(1)]), None) == "elementwise"
    assert classify(GloballyClippedSGD([torch.zeros(1)]), "tensorwise") == "tensorwise"
