"""Ordinary Lightning programs. Each takes `fit(module, **trainer_arguments)` and returns what must equal DDP's."""

import copy
from functools import partial

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torchmetrics
from pytorch_lightning import callbacks
from pytorch_lightning.tuner import Tuner
from pytorch_lightning.utilities import grad_norm
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.models import (
    INPUTS,
    OUTPUTS,
    WIDTH,
    Layer,
    ManualModule,
    Module,
    Net,
    ValidatedModule,
    blunt_adam,
    loader,
    loss_of,
    momentum_sgd,
    rank_device,
    scaled_precision,
)

PROGRAMS = {}


def program(
    function=None,
    *,
    reference="ddp_find_unused_parameters_true",
    tolerance=1e-5,
    devices=("cpu", "cuda"),
    min_torch=None,
):
    """`devices` and `min_torch` say where DDP itself can run it."""
    if function is None:
        return partial(program, reference=reference, tolerance=tolerance, devices=devices, min_torch=min_torch)
    function.reference, function.tolerance, function.devices = reference, tolerance, devices
    function.min_torch = min_torch
    PROGRAMS[function.__name__] = function
    return function


# Optimizers and schedulers


@program
def groups_and_schedulers(fit):
    class Grouped(Module):
        def configure_optimizers(self):
            groups = [
                {"params": [(name, p) for name, p in self.named_parameters() if p.ndim == ndim], "lr": 0.01 * ndim}
                for ndim in (2, 1)
            ]
            optimizer = blunt_adam([*groups, {"params": [], "param_names": []}], amsgrad=True)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    return fit(Grouped())


@program
def every_torch_optimizer(fit):
    names = ["ASGD", "Adadelta", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]
    options = {name: {"eps": 1e-2} for name in ("Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop")}
    return [
        fit(Module(optimizer=partial(getattr(torch.optim, name), lr=0.01, **options.get(name, {}))), max_epochs=1)
        for name in names
    ]


@program
def fused_and_foreach(fit):
    return [fit(Module(optimizer=partial(blunt_adam, **{flag: True}))) for flag in ("fused", "foreach")]


@program(tolerance=1e-4)
def lbfgs(fit):
    return fit(Module(optimizer=partial(torch.optim.LBFGS, lr=0.1, max_iter=2)), max_steps=2)


@program
def no_optimizer(fit):
    first = fit(Module(optimizer=lambda _: None), max_epochs=1)
    fit.trainer().fit(Module(optimizer=lambda _: None), ckpt_path=fit.folder / "end.ckpt")
    return first


@program
def step_hooks_see_real_parameters(fit):
    class Hooked(Module):
        def configure_optimizers(self):
            def note(optimizer, *_):
                self.seen.append([p.detach().clone() for p in optimizer.param_groups[0]["params"]])

            optimizer = momentum_sgd(self.parameters())
            optimizer.register_step_pre_hook(note)
            optimizer.register_step_post_hook(note)
            return optimizer

    return fit(Hooked())


@program
def optimizer_replaced_midway(fit):
    class Replace(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                trainer.optimizers = [blunt_adam(module.parameters())]

    return fit(Module(), callbacks=[Replace()])


@program
def optimizer_state_reset(fit):
    class Resets(Module):
        def on_train_epoch_start(self):
            self.trainer.optimizers[0].state.clear()

    return fit(Resets())


@program
def optimizer_kept_between_fits(fit):
    module = Module()
    optimizer = momentum_sgd(module.parameters())
    module.build_optimizer = lambda _: optimizer
    return fit(module), fit(module), fit(module, strategy="ddp")


@program
def parameter_outside_the_optimizer(fit):
    class ByHand(Module):
        @torch.no_grad()
        def on_train_batch_end(self, *_):
            self.net.last.bias -= 0.1 * self.net.last.bias.grad
            self.net.last.bias.grad = None

    return fit(ByHand(optimizer=lambda parameters: momentum_sgd(list(parameters)[:-1])))


# Gradients


@program
def accumulation_with_clipping(fit):
    return [
        fit(Module(), accumulate_grad_batches=3, gradient_clip_val=0.8),
        fit(Module(), accumulate_grad_batches=2, gradient_clip_val=0.02, gradient_clip_algorithm="value"),
        fit(Module(), callbacks=[callbacks.GradientAccumulationScheduler({0: 4, 1: 1})]),
    ]


@program
def gradients_zeroed_in_place(fit):
    class Zeroes(Module):
        def optimizer_zero_grad(self, epoch, index, optimizer):
            optimizer.zero_grad(set_to_none=False)

    return fit(Zeroes(), accumulate_grad_batches=2), fit(Zeroes(optimizer=partial(blunt_adam, foreach=True)))


@program
def gradient_norms_logged(fit):
    class Logs(Module):
        def on_after_backward(self):
            self.seen.append(self.net.last.weight.grad.norm())

        def on_before_optimizer_step(self, optimizer):
            if self.global_rank == 1:
                self.seen.append(grad_norm(self, 2))

        def on_train_batch_end(self, *_):
            self.seen.append(nn.utils.get_total_norm([p.grad for p in self.parameters()]))

    return fit(Logs(), gradient_clip_val=1.0)


@program
def own_clipping(fit):
    class Clips(Module):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
            self.seen.append(nn.utils.clip_grad_norm_(self.net.layers.parameters(), 0.3, foreach=False))
            self.net.last.weight.grad.data *= -0.5
            self.net.first.weight.grad /= 3
            self.net.first.bias.grad = None
            self.seen.append(grad_norm(self, 2))

    return fit(Clips())


@program
def backward_inside_training_step(fit):
    """As in adversarial training: that pass stays on its rank, and only some ranks run it."""

    class Adversarial(Module):
        def training_step(self, batch, index):
            x = batch[0].clone().requires_grad_()
            if self.global_rank == 0:
                loss_of(self, (x, batch[1])).backward()
                x = x + 0.1 * x.grad
            return loss_of(self, (x.detach(), batch[1]))

    return fit(Adversarial())


@program
def gradient_penalty(fit):
    class Penalized(Module):
        def training_step(self, batch, index):
            x = batch[0].clone().requires_grad_()
            loss = loss_of(self, (x, batch[1]))
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            return loss + slope.square().sum()

    return fit(Penalized())


@program
def own_gradient_hooks(fit):
    class Hooked(Module):
        def on_fit_start(self):
            self.net.first.weight.register_hook(lambda gradient: gradient * 2)
            self.net.first.bias.register_post_accumulate_grad_hook(lambda p: self.seen.append(p.grad.clone()))

    return fit(Hooked())


# Manual optimization


@program
def one_parameter_in_two_optimizers(fit):
    class Shared(ManualModule):
        def training_step(self, batch, index):
            optimizer = self.optimizers()[index % 2]

            def closure():
                self.manual_backward(loss := loss_of(self, batch), retain_graph=True)
                self.manual_backward(loss)

            optimizer.step(closure=closure)
            if index % 2:
                optimizer.zero_grad()

        def configure_optimizers(self):
            return momentum_sgd(self.parameters(), lr=0.01), torch.optim.Adafactor(self.net.layers.parameters())

    return fit(Shared())


@program
def toggled_with_accumulation(fit):
    class Pair(ManualModule):
        def __init__(self):
            super().__init__()
            self.other = Net()

        def training_step(self, batch, index):
            for optimizer in self.optimizers():
                with optimizer.toggle_model(sync_grad=index % 2 == 1):
                    self.manual_backward(F.mse_loss(self.net(batch[0]) + self.other(batch[0]), batch[1]))
                    if index % 2 == 1:
                        self.clip_gradients(optimizer, 1.0, "norm")
                        optimizer.step()
                        optimizer.zero_grad()

        def configure_optimizers(self):
            return momentum_sgd(self.net.parameters()), blunt_adam(self.other.parameters())

    return fit(Pair())


@program
def gradients_computed_by_hand(fit):
    class ByHand(ManualModule):
        def training_step(self, batch, index):
            parameters = list(self.parameters())
            for p, gradient in zip(parameters, torch.autograd.grad(loss_of(self, batch), parameters), strict=True):
                p.grad = self.trainer.strategy.reduce(gradient)
            self.optimizers(use_pl_optimizer=False).step()

    return fit(ByHand())


# Which parameters take part


@program
def use_varies_by_rank_and_step(fit):
    class Skips(Net):
        calls = 0

        def middle(self, x):
            self.calls += 1
            for index, layer in enumerate(self.layers[:-1]):
                x = layer(x) if (index + self.calls // 2 + dist.get_rank() * (self.calls % 2)) % 2 else x
            return x

    return fit(Module(Skips()), gradient_clip_val=1.0), fit(Module(Skips()), accumulate_grad_batches=2)


@program
def tied_and_frozen(fit):
    net = Net()
    net.layers[2].linear.weight = net.layers[0].linear.weight
    net.layers[1].requires_grad_(False)
    net.count = nn.Parameter(torch.tensor([dist.get_rank()]), requires_grad=False)
    net.nothing = nn.Parameter(torch.empty(0), requires_grad=False)
    return fit(Module(net))


@program
def frozen_midway(fit):
    class Freezes(Module):
        def on_train_epoch_start(self):
            self.net.layers[1].requires_grad_(self.current_epoch != 1)

    return fit(Freezes(), max_epochs=3)


@program
def parameters_that_share_memory(fit):
    net = Net()
    net.layers[1].linear.weight = nn.Parameter(net.layers[0].linear.weight.t())
    return fit(Module(net))


@program
def embedding_with_max_norm(fit):
    class Lookup(Net):
        def __init__(self):
            super().__init__()
            self.first = nn.Embedding(40, WIDTH, max_norm=1)

        def forward(self, x):
            return super().forward((x[:, 0].abs() * 10).long())

    return fit(Module(Lookup()))


@program
def ignored_by_ddp(fit):
    module = Module()
    module._ddp_params_and_buffers_to_ignore = ["net.last.bias"]
    nn.init.constant_(module.net.last.bias, dist.get_rank())
    return fit(module)


def _recomputed(order, reentrant):
    class Recomputed(Net):
        def middle(self, x):
            for index in order:
                x = checkpoint(self.layers[index], x, use_reentrant=reentrant)
            return x

    return Module(Recomputed())


@program(reference="ddp")
def reentrant_checkpointing_under_a_frozen_head(fit):
    module = _recomputed([0, 1, 2], reentrant=True)
    module.net.last.requires_grad_(False)
    return fit(module)


@program
def repeated_layer_with_checkpointing(fit):
    """DDP refuses the reentrant form, so it runs the other."""
    return fit(_recomputed([0, 1, 0, 2, 1], reentrant=not fit.is_reference), gradient_clip_val=1.0)


@program(devices=["cpu"])  # NCCL has no sparse all-reduce
def sparse_gradients(fit):
    class Lookup(Net):
        def __init__(self):
            super().__init__()
            self.first = nn.EmbeddingBag(20, WIDTH, sparse=True)

        def forward(self, x):
            return super().forward((x.abs() * 5).long().clamp(max=19))

    adagrad = partial(torch.optim.Adagrad, lr=0.05, eps=1e-2)
    return fit(Module(Lookup(), adagrad)), fit(Module(Lookup(), adagrad), accumulate_grad_batches=2)


class _Normalized(Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)


@program
def buffers(fit):
    class Manual(ManualModule, ValidatedModule):
        def training_step(self, batch, index):
            self.manual_backward(loss_of(self, batch))
            self.optimizers().step()
            self.zero_grad()

    return fit(ValidatedModule(Net(_Normalized)), accumulate_grad_batches=3), fit(Manual(Net(_Normalized)))


@program(devices=["cuda"])  # torch has its kernels for GPUs only
def synchronized_batch_norm(fit):
    return fit(ValidatedModule(Net(_Normalized)), sync_batchnorm=True, accumulate_grad_batches=2)


@program
def uneven_validation(fit):
    class Uneven(Module):
        def validation_step(self, batch, index):
            self.seen.append(loss_of(self, batch))

        def val_dataloader(self):
            return loader(1 + self.global_rank)

    return fit(Uneven(Net(_Normalized)))


@program(min_torch="2.11")  # an older DDP cannot broadcast complex parameters on gloo
def mixed_dtypes_and_layouts(fit):
    class Odd(Layer):
        def __init__(self):
            super().__init__()
            self.wide = nn.Parameter(torch.randn(WIDTH, dtype=torch.float64))
            self.phase = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
            self.scalar = nn.Parameter(torch.tensor(0.5))
            self.linear.weight = nn.Parameter(self.linear.weight.detach().t())

        def forward(self, x):
            return super().forward(x) * self.scalar + (x * self.wide).float().sin() + (x * self.phase).real.cos()

    return fit(Module(Net(Odd), blunt_adam), gradient_clip_val=1.0)


@program
def recurrent_and_attention(fit):
    class Sequence(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(INPUTS, 8)
            self.attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1)
            self.last = nn.utils.parametrizations.weight_norm(nn.Linear(8, OUTPUTS))

        def forward(self, x):
            return self.last(self.attention(self.lstm(x)[0]))

    return fit(Module(Sequence()))


@program
def weights_rebound_after_each_step(fit):
    class Rebinds(Module):
        def on_train_batch_end(self, *_):
            for p in self.parameters():
                p.data = p.data.clamp(-0.3, 0.3)

    return fit(Rebinds())


# Precision


@program(tolerance=1e-11)
def double_precision(fit):
    return fit(Module(), precision="64-true", gradient_clip_val=1.0)


@program(tolerance=2e-2)
def sixteen_bits(fit):
    return [fit(Module(), precision=precision, max_epochs=1) for precision in ("bf16-mixed", "bf16-true", "16-true")]


@program(tolerance=2e-3)
def float16_with_a_loss_scaler(fit):
    return fit(Module(), plugins=scaled_precision(init_scale=256), gradient_clip_val=1.0, accumulate_grad_batches=2)


@program(tolerance=2e-3)
def overflow_on_one_rank(fit):
    class Overflows(Module):
        def training_step(self, batch, index):
            loss = loss_of(self, batch)
            if (self.global_rank, index) == (1, 1):  # in one element, which one rank owns
                loss = loss + self.net.last.bias[0] * torch.inf
            self.seen.append(self.trainer.precision_plugin.scaler.get_scale())
            return loss

    def scaled():
        return scaled_precision(init_scale=256, growth_interval=3)

    fused = Overflows(optimizer=partial(blunt_adam, fused=True))
    return fit(Overflows(), plugins=scaled(), gradient_clip_val=1.0), fit(fused, plugins=scaled())


@program
def compiled(fit):
    torch.compiler.reset()
    module = ValidatedModule()
    module.net.compile(backend="inductor" if rank_device().type == "cuda" else "aot_eager")
    return fit(module, gradient_clip_val=1.0), fit(torch.compile(Module(), backend="aot_eager"))


# Callbacks and tools


@program
def weight_averaging(fit):
    swa = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1, device=None)
    ema = callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.7))
    return fit(Module(Net(_Normalized)), callbacks=[swa], max_epochs=3), fit(ValidatedModule(), callbacks=[ema])


@program
def pruning(fit):
    torch.manual_seed(0)  # the callback goes back to the weights that each rank had before the broadcast
    # Only once: on the CPU the reset aliases the callback's own copy, which training under DDP then overwrites.
    once = {"use_lottery_ticket_hypothesis": lambda epoch: epoch == 0}
    # At an amount of 0.2 on three ranks, two weights tie at the threshold, and rounding decides which is pruned.
    prune = callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.25, **once)
    return fit(Module(), callbacks=[prune], max_epochs=3)


@program
def early_stopping_and_best_checkpoint(fit):
    best = callbacks.ModelCheckpoint(monitor="val_loss", mode="max", save_last=True)
    stop = callbacks.EarlyStopping("val_loss", min_delta=10, patience=1)
    result = fit(ValidatedModule(), callbacks=[best, stop], enable_checkpointing=True, max_epochs=9)
    return result, torch.load(best.best_model_path)["optimizer_states"], best.best_model_score


@program
def learning_rate_finder(fit):
    class Tuned(Module):
        lr = 1.0

        def configure_optimizers(self):
            return momentum_sgd(self.parameters(), self.lr)

    module, trainer = Tuned(), fit.trainer(max_epochs=4)
    finder = Tuner(trainer).lr_find(module, min_lr=1e-3, max_lr=0.05, num_training=14)
    return finder.results, fit(module, trainer=trainer)


@program
def metrics_and_every_entry_point(fit):
    class Scored(ValidatedModule):
        def __init__(self):
            super().__init__()
            self.error = torchmetrics.MeanAbsoluteError()
            self.example_input_array = torch.ones(2, INPUTS)

        def test_step(self, batch, index):
            self.error(self(batch[0]), batch[1].contiguous())
            self.log("error", self.error)

        def predict_step(self, batch, index):
            return self(batch[0])

    module, trainer, data = Scored(), fit.trainer(enable_model_summary=True), loader(2, seed=2)
    before = trainer.validate(module, verbose=False)
    result = fit(module, trainer=trainer)
    after = trainer.test(module, data, verbose=False), trainer.predict(module, data)
    return before, result, after, copy.deepcopy(module.net)(data.dataset[0][0])


# Code that bypasses the module's own parameters


@program
def torchscript_and_copies_made_in_cpp(fit):
    class Anchored(Module):
        def training_step(self, batch, index):
            weight = self.net.first.weight
            return loss_of(self, batch) + 0.1 * (torch.tensor(weight) * weight).sum() + scripted(self.net.last.bias)

    scripted = torch.jit.CompilationUnit("def f(x):\n  return x.tanh().sum()\n").f
    net = Net()
    net.layers[1] = torch.jit.script(net.layers[1])
    return fit(Anchored(net))


@program(devices=("cpu",))  # a move to the GPU leaves views behind
def views_taken_before_training(fit):
    class Mirrored(Layer):
        def __init__(self):
            super().__init__()
            self.mirror = self.linear.weight.detach().t()
            both = torch.randn(WIDTH, WIDTH)
            self.column, self.row = nn.Parameter(both[:, 0]), nn.Parameter(both[-1])

        def forward(self, x):
            return super().forward(x) + 0.1 * F.linear(x * self.column + self.row, self.mirror).tanh()

    return fit(Module(Net(Mirrored)))


@program
def complex_views_addresses_and_storages(fit):
    class Spectral(Layer):
        def __init__(self):
            super().__init__()
            self.pairs = nn.Parameter(torch.randn(WIDTH, 2))

        def forward(self, x):
            return super().forward(x) * torch.view_as_complex(self.pairs).abs().tanh()

    class Decayed(Module):
        def training_step(self, batch, index):
            distinct = {parameter.data_ptr(): parameter for parameter in self.parameters()}
            return loss_of(self, batch) + 0.01 * sum(parameter.square().sum() for parameter in distinct.values())

        def on_train_end(self):
            self.seen.append([each.untyped_storage().nbytes() for each in self.state_dict().values()])

    return fit(Decayed(Net(Spectral)))


@program
def selective_checkpointing_and_forward_mode(fit):
    class Flow(Module):
        def validation_step(self, batch, index):
            x = batch[0]
            self.seen.append(torch.func.jvp(self.net.first, (x,), (torch.ones_like(x),)))

        def val_dataloader(self):
            return loader(1)

    net = Net()
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    for layer in net.layers:
        layer.linear.forward = lambda x, own=layer.linear: nn.functional.linear(x, own.weight.to(x.dtype), own.bias)
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, context_fn=contexts)
    return fit(Flow(net), inference_mode=False)


@program
def rank_0_exports_before_a_save(fit):
    class Exports(Module):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                self.seen.append(copy.deepcopy(self.state_dict()))
            self.trainer.save_checkpoint(fit.folder / "epoch.ckpt")

    return fit(Exports())


# Collectives of the user's own, with ranks on different paths


@program
def metric_over_uneven_validation(fit):
    class Uneven(Module):
        def validation_step(self, batch, index):
            self.error.update(self(batch[0]), batch[1])
            self.log("error", self.error)

        def val_dataloader(self):
            return loader(1 + 2 * self.global_rank)

        def on_validation_end(self):
            self.seen.append(self.trainer.callback_metrics["error"])

    module = Uneven()
    module.error = torchmetrics.MeanAbsoluteError()
    return fit(module, val_check_interval=2)


class SumsInBackward(torch.autograd.Function):
    """As `SyncBatchNorm` does."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient.new_ones(1))
        return gradient


def skips_a_head(fit, first_step):
    class TwoHeads(Module):
        def forward(self, x):
            x = self.net.first(x)
            for layer in self.net.layers:
                x = SumsInBackward.apply(layer(x))
            skips = self.global_rank == 0 and self.global_step >= first_step
            return self.net.last(x) + (0 if skips else self.second(x))

    module = TwoHeads(Net(depth=5))
    module.second = nn.Linear(WIDTH, OUTPUTS)
    return fit(module)


@program
def collective_in_backward_and_a_skipped_head(fit):
    return [skips_a_head(fit, first_step) for first_step in (0, 2)]
