"""Fabric programs as users write them. Each returns what it is compared with "ddp" by."""

import copy
import itertools
import pickle

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.fabric.loops import loss_of, saved, scaled_precision, train
from tests.models import INPUTS, OUTPUTS, WIDTH, Layer, Net, batches, blunt_adam, momentum_sgd

PROGRAMS = {}


def program(tolerance=1e-5, stages=(1, 2, 3), **fabric_arguments):
    """An argument that is a function is called for each Fabric."""

    def register(function):
        PROGRAMS[function.__name__] = function, tolerance, stages, fabric_arguments
        return function

    return register


def set_up(fabric, model=None, optimizer=momentum_sgd):
    model = Net() if model is None else model
    return fabric.setup(model, optimizer(model.parameters()))


def usual(fabric, folder, model=None, **arguments):
    model, optimizer = set_up(fabric, model)
    norms = train(fabric, model, optimizer, **arguments)
    return norms, model.state_dict(), saved(fabric, folder, {"model": model, "optimizer": optimizer, "step": 3})


@program()
def accumulation_and_clipping(fabric, folder):
    result = usual(fabric, folder, accumulation=3)
    assert min(result[0]) > 0.3
    return result


@program()
def two_optimizers_after_the_model(fabric, folder):
    model = fabric.setup_module(Net())
    matrices, others = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    first, second = fabric.setup_optimizers(momentum_sgd(matrices), blunt_adam(others))
    scheduler = torch.optim.lr_scheduler.StepLR(first, 1, 0.5)
    norms = []
    for step in range(3):
        norms += train(fabric, model, first, second, steps=[step], max_norm=0.1)
        scheduler.step()
    state = {"model": model, "first": first, "second": second, "scheduler": scheduler}
    return norms, second.state_dict(), saved(fabric, folder, state)


@program()
def plain_backward_and_other_clipping(fabric, folder):
    net = Net()
    optimizer = momentum_sgd(net.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    model, optimizer, scheduler = fabric.setup(net, optimizer, scheduler=scheduler)
    norms = []
    for batch in batches():
        optimizer.zero_grad()
        loss_of(fabric, model, batch).backward()
        norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.4, norm_type=float("inf")))
        fabric.clip_gradients(model, optimizer, clip_val=0.05)
        optimizer.step()
        scheduler.step()
    return norms, model.state_dict()


@program()
def the_forward_pass_decides_on_synchronization(fabric, folder):
    model, optimizer = set_up(fabric)
    for batch in batches(2):
        loss = loss_of(fabric, model, batch)
        with fabric.no_backward_sync(model):
            fabric.backward(loss)
        optimizer.step()
    return model.state_dict()


@program()
def adversarial_models(fabric, folder):
    generator, generator_optimizer = set_up(fabric)
    critic = nn.Sequential(nn.Linear(OUTPUTS, WIDTH), Layer(), nn.Linear(WIDTH, 1))
    critic, critic_optimizer = set_up(fabric, critic, blunt_adam)
    for x, real in fabric.to_device(batches()):
        fake = generator(x)
        critic_optimizer.zero_grad()
        fabric.backward(F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean())
        critic_optimizer.step()
        generator_optimizer.zero_grad()
        fabric.backward(F.softplus(-critic(fake)).mean())
        generator_optimizer.step()
    with torch.no_grad():
        samples = [generator(x) for x, _ in fabric.to_device(batches(1 + fabric.global_rank))]
    state = {"generator": generator, "critic": critic, "g": generator_optimizer, "c": critic_optimizer}
    return fabric.all_reduce(sum(samples)), saved(fabric, folder, state)


@program()
def one_optimizer_for_two_models_and_a_loose_parameter(fabric, folder):
    encoder, decoder = nn.Linear(INPUTS, INPUTS), Net()
    loose = nn.Parameter(torch.ones((), device=fabric.device))
    optimizer = momentum_sgd([*encoder.parameters(), *decoder.parameters(), loose])
    encoder, optimizer = fabric.setup(encoder, optimizer)
    decoder = fabric.setup(decoder)
    for x, y in fabric.to_device(batches()):
        fabric.backward(F.mse_loss(decoder(encoder(x)), y) + loose.square())
        fabric.clip_gradients(decoder, optimizer, max_norm=0.5)
        optimizer.step()
        optimizer.zero_grad()
    return saved(fabric, folder, {"encoder": encoder, "decoder": decoder, "optimizer": optimizer, "loose": loose})


@program()
def a_later_group_from_another_model(fabric, folder):
    encoder = fabric.setup(nn.Linear(INPUTS, INPUTS))
    decoder, optimizer = set_up(fabric)
    for step, (x, y) in enumerate(fabric.to_device(batches())):
        if step == 2:
            optimizer.add_param_group({"params": list(encoder.parameters())})
        fabric.backward(F.mse_loss(decoder(encoder(x)), y))
        optimizer.step()
        optimizer.zero_grad()
    return saved(fabric, folder, {"encoder": encoder, "decoder": decoder, "optimizer": optimizer})


@program()
def an_optimizer_that_is_never_set_up(fabric, folder):
    model = fabric.setup(Net())
    optimizer = momentum_sgd(model.parameters())
    return train(fabric, model, optimizer), saved(fabric, folder, {"model": model, "optimizer": optimizer})


@program()
def a_teacher_and_an_average(fabric, folder):
    teacher = fabric.setup(Net())
    model, optimizer = set_up(fabric)
    average = copy.deepcopy(model)
    frozen = fabric.to_device(nn.Identity())
    for x, _ in fabric.to_device(batches()):
        with torch.no_grad():
            target = frozen(teacher(x) + average(x))
        fabric.backward(F.mse_loss(model(x), target))
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(parameter, 0.3)
    return saved(fabric, folder, {"model": model, "average": average, "teacher": teacher})


@program()
def a_loss_through_a_frozen_model(fabric, folder):
    critic = fabric.setup(nn.Sequential(nn.Linear(OUTPUTS, WIDTH), Layer())).requires_grad_(False)

    def loss(fabric, model, batch):
        x, y = fabric.to_device(batch)
        return F.mse_loss(critic(model(x)), critic(y))

    return usual(fabric, folder, loss=loss)


@program()
def frozen_layers_and_a_filter(fabric, folder):
    net = Net()
    net.layers[:2].requires_grad_(False)
    model, optimizer = fabric.setup(net, momentum_sgd(p for p in net.parameters() if p.requires_grad))
    train(fabric, model, optimizer)
    filters = {
        "model": lambda name, _: "layers.0" not in name,
        "large": lambda _, value: bool(value.norm() > 1.5),
        "nothing": lambda *_: False,
        "optimizer": lambda name, _: name == "param_groups",
    }
    state = {"model": model, "large": model, "nothing": model, "optimizer": optimizer}
    return saved(fabric, folder, state, filter=filters)


@program()
def a_second_phase_with_a_new_setup(fabric, folder):
    net = Net()
    model, first = set_up(fabric, net)
    train(fabric, model, first, steps=[0])
    model, optimizer = set_up(fabric, net, blunt_adam)
    last = fabric.setup_optimizers(momentum_sgd(model.last.parameters()))
    for each in optimizer, first, last:
        train(fabric, model, each, steps=[1])
    head = usual(fabric, folder, nn.Sequential(copy.deepcopy(model.first), nn.Linear(WIDTH, OUTPUTS)), steps=[0])
    return head, saved(fabric, folder, {"model": model, "first": first, "optimizer": optimizer, "last": last})


def normalized():
    return nn.Sequential(nn.Linear(INPUTS, WIDTH), nn.BatchNorm1d(WIDTH), Layer(), nn.Linear(WIDTH, OUTPUTS))


@program()
def buffers_and_uneven_evaluation(fabric, folder):
    model, optimizer = set_up(fabric, normalized())
    metric = fabric.to_device(torchmetrics.MeanSquaredError())
    seen = []
    for step in range(2):
        train(fabric, model.train(), optimizer, steps=[step])
        seen.append(copy.deepcopy(dict(model.module.named_buffers())))
        with torch.no_grad():
            for x, y in fabric.to_device(batches(1 + 2 * fabric.global_rank)):
                metric.update(model.eval()(x), y)
        seen += [metric.compute(), fabric.all_gather(fabric.global_rank), fabric.broadcast(fabric.global_rank, 1)]
    return seen, saved(fabric, folder, {"model": model})


@program()
def copies_of_the_wrapper(fabric, folder):
    """The best model so far is evaluated, and others are trained."""
    model, optimizer = set_up(fabric, normalized())
    train(fabric, model, optimizer, steps=[0])
    best, first, second = copy.deepcopy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    with torch.no_grad():
        seen = [loss_of(fabric, each.eval(), b) for each in (model, best) for b in batches(1 + fabric.global_rank)]
    seen += train(fabric, first, momentum_sgd(first.parameters()), steps=[1, 2])
    third = copy.deepcopy(first)
    for each in second, third:
        seen += train(fabric, each, fabric.setup_optimizers(momentum_sgd(each.parameters())), steps=[3])
    return seen, first.state_dict(), second.state_dict(), saved(fabric, folder, {"best": best, "third": third})


@program()
def more_backward_passes_than_forward_passes(fabric, folder):
    """They stay on their rank, until a later pass averages them, or they are the same everywhere, or are dropped."""
    model, optimizer = set_up(fabric)
    seen = []
    for x, y in fabric.to_device(batches(2)):
        output = model(x)
        fabric.backward(F.mse_loss(output, y), retain_graph=True)
        fabric.backward(output.abs().mean())
        seen.append(model.last.weight.grad.clone())
        fabric.backward(model.module(x + 1).std())
        fabric.backward(model(x + 2).std())
        fabric.backward(sum(p.square().sum() for p in model.parameters()) / 100)
        seen.append(fabric.clip_gradients(model, optimizer, max_norm=0.3))
        optimizer.step()
        fabric.backward(model.module(x).std())
        optimizer.zero_grad()
    return seen, model.state_dict()


@program()
def collectives_on_gradients_and_parameters(fabric, folder):
    model, optimizer = set_up(fabric)
    seen = []
    for batch in batches(2):
        fabric.backward(loss_of(fabric, model, batch))
        seen.append(fabric.all_reduce(model.first.weight.grad).clone())
        dist.all_reduce(model.first.bias.grad)
        dist.all_reduce(model.last.bias.grad, async_op=True).wait()
        dist.broadcast(model.layers[0].linear.bias.grad, 1)
        seen += [fabric.all_gather(model.last.weight.grad), fabric.all_gather(model.last.weight).detach()]
        seen.append(fabric.clip_gradients(model, optimizer, max_norm=0.3))
        optimizer.step()
        optimizer.zero_grad()
        seen.append(fabric.broadcast(model.first.weight if fabric.is_global_zero else None).detach().clone())
        weights = fabric.broadcast(model.state_dict())  # rank 0 goes on holding views of its parameters
    return seen, weights


@program()
def evaluation_on_rank_0_alone(fabric, folder):
    model, optimizer = set_up(fabric)
    seen = []
    for step in range(2):
        train(fabric, model, optimizer, steps=[step])
        if fabric.is_global_zero:
            with torch.no_grad():
                seen.append(loss_of(fabric, model, batches(1)[0]))
        fabric.barrier()
    return seen, model.state_dict()


@program(stages=(1, 2))
def a_saliency_map_on_rank_0_alone(fabric, folder):
    model, optimizer = set_up(fabric)
    x = torch.ones(2, INPUTS, device=fabric.device, requires_grad=True)
    for step in range(2):
        optimizer.zero_grad()
        train(fabric, model, optimizer, steps=[step])
        if fabric.is_global_zero:
            model.module(x).sum().backward()
    return x.grad, model.state_dict()


@program()
def a_gradient_penalty(fabric, folder):
    def loss(fabric, model, batch):
        x, y = fabric.to_device(batch)
        output = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return F.mse_loss(output, y) + slope.square().mean()

    return usual(fabric, folder, loss=loss)


class WithMethods(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, x, y):
        return F.mse_loss(self.net(x), y)

    def embed(self, x):
        return self.net.middle(self.net.first(x))


@program()
def marked_methods(fabric, folder):
    model, optimizer = set_up(fabric, WithMethods())
    model.mark_forward_method("embed")
    train(fabric, model, optimizer, loss=lambda fabric, model, batch: model.training_step(*fabric.to_device(batch)))
    train(fabric, model, optimizer, loss=lambda fabric, model, batch: model.embed(fabric.to_device(batch[0])).std())
    return model.state_dict()


@program()
def a_closure(fabric, folder):
    states = []
    for build in momentum_sgd, lambda parameters: torch.optim.LBFGS(parameters, lr=0.1, max_iter=2):
        model, optimizer = set_up(fabric, Net(depth=1), build)

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            fabric.backward(loss := loss_of(fabric, model, batches(1)[0]))
            return fabric.all_reduce(loss.detach())

        states += [optimizer.step(closure), optimizer.step(closure), model.state_dict()]
    return states


@program()
def data_loaders(fabric, folder):
    model, optimizer = set_up(fabric)
    data = TensorDataset(*map(torch.cat, zip(*batches(rank=0), strict=True)))
    loader = fabric.setup_dataloaders(DataLoader(data, 4, shuffle=True))
    for batch in itertools.chain(loader, loader):
        fabric.backward(loss_of(fabric, model, batch))
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@program(plugins=scaled_precision, tolerance=1e-4)
def float16_with_a_scaler(fabric, folder):
    model, optimizer = set_up(fabric)
    norms = torch.stack(train(fabric, model, optimizer, steps=range(6), accumulation=1))
    assert not norms[0].isfinite()
    assert norms[-1].isfinite()
    state = {"model": model, "optimizer": optimizer, "precision": fabric.strategy.precision}
    return norms.isfinite(), saved(fabric, folder, state)


@program(precision="bf16-mixed")
def bfloat16_mixed(fabric, folder):
    return usual(fabric, folder, accumulation=1)


@program(precision="64-true", tolerance=1e-12)
def float64(fabric, folder):
    return usual(fabric, folder, loss=lambda fabric, model, batch: model(fabric.to_device(batch[0])).square().mean())


class Constants(Net):
    """It has values that no `reset_parameters` would give it."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.full((OUTPUTS,), 0.5))
        self.shift = nn.Parameter(torch.empty(OUTPUTS))
        nn.init.normal_(self.shift)
        self.register_buffer("offset", torch.arange(OUTPUTS), persistent=False)
        self.dropout = nn.Dropout(0.2)

    def forward(self, x):
        return self.dropout(super().forward(x)) * self.scale + self.shift + self.offset


@program()
def empty_init_and_values_by_hand(fabric, folder):
    with fabric.init_module(empty_init=True):
        net = Constants()
    for name, parameter in net.named_parameters():
        if "norm" not in name and name != "scale":
            parameter.data.copy_(torch.randn(parameter.shape) * 0.3)
    return usual(fabric, folder, net)


@program()
def empty_init_and_a_raw_load(fabric, folder):
    """Before the set-up on rank 0 alone, and after it on all ranks."""
    fabric.save(folder / "raw.pt", Constants().state_dict())
    with fabric.init_module(empty_init=True):
        first, second = Constants(), Constants()
    if fabric.is_global_zero:
        fabric.load_raw(folder / "raw.pt", first)
    result = usual(fabric, folder, first)
    model, optimizer = set_up(fabric, second)
    fabric.load_raw(folder / "raw.pt", model)
    fabric.save(folder / "optimizer.pt", result[2]["optimizer"])
    fabric.load_raw(folder / "optimizer.pt", optimizer)
    return result, train(fabric, model, optimizer), model.state_dict()


@program()
def sharded_objects_inside_other_values(fabric, folder):
    model, optimizer = set_up(fabric)
    train(fabric, model, optimizer)
    parts = {"parameters": dict(model.module.named_parameters()), "layers": [model.last], "optimizers": [optimizer]}
    loaded = saved(fabric, folder, {"parts": parts, "weights": model.state_dict(), "raw": model.module})
    parts = loaded.pop("parts")
    return loaded, parts["parameters"], parts["layers"][0].state_dict(), parts["optimizers"][0].state_dict()
