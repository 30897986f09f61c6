"""Small models and data that differ on every rank, with an optimizer that shows a wrongly scaled gradient."""

import operator

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning_utilities.core.imports import compare_version
from pytorch_lightning.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

INPUTS, WIDTH, OUTPUTS = 6, 11, 3
TINY_BUCKET_MB = 600 / 2**20  # several buckets, with cuts inside tensors
DISK = "/var/tmp"  # to offload to. /tmp is often in memory, which would be refused.


def momentum_sgd(parameters, lr=0.05):
    return torch.optim.SGD(parameters, lr=lr, momentum=0.8, weight_decay=0.02)


class UnknownSGD(torch.optim.SGD):
    """It is not in our table, which would win over `optimizer_kind`."""

    def step(self, closure=None):
        return super().step(closure)


def unknown_sgd(parameters):
    return UnknownSGD(parameters, lr=0.05, momentum=0.8, weight_decay=0.02)


def blunt_adam(parameters, **options):
    """With an eps so large that the gradient's scale matters."""
    return torch.optim.AdamW(parameters, lr=0.02, eps=1e-2, **options)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Net(nn.Module):
    def __init__(self, layer=Layer, depth=3):
        super().__init__()
        self.first = nn.Linear(INPUTS, WIDTH)
        self.layers = nn.ModuleList(layer() for _ in range(depth))
        self.last = nn.Linear(WIDTH, OUTPUTS)

    def middle(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


def batches(count=4, rank=None, seed=0):
    rank = (dist.get_rank() if dist.is_initialized() else 0) if rank is None else rank
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    return [(x, x[:, :OUTPUTS].sin() * 2) for x in torch.randn(count, 5, INPUTS, generator=generator)]


def loader(*args, **kwargs):
    return DataLoader(batches(*args, **kwargs), batch_size=None)


def rank_device():
    """Where this rank trains: on its GPU under NCCL, and otherwise on the CPU."""
    on_gpu = dist.is_initialized() and dist.get_backend() == "nccl"
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def device_of(model):
    """A Trainer leaves its module on the CPU. A mere function is taken to compute on the rank's device."""
    return next(model.parameters()).device if isinstance(model, nn.Module) else rank_device()


def scaled_precision(**options):
    """What `precision="16-mixed"` is on a GPU. On the CPU, Lightning would take bfloat16 and no scaler."""
    device = rank_device().type
    return MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, **options))


def loss_of(model, batch):
    x, y = batch
    output = model(x.to(device_of(model)))
    return F.mse_loss(output, y.to(output))


class Module(pl.LightningModule):
    def __init__(self, net=None, optimizer=momentum_sgd):
        super().__init__()
        self.net, self.build_optimizer = net or Net(), optimizer
        self.seen = []  # whatever a test wants compared besides the weights

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return loss_of(self, batch)

    def configure_optimizers(self):
        return self.build_optimizer(self.parameters())

    def train_dataloader(self):
        return loader()


class ManualModule(Module):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False


class ValidatedModule(Module):
    def validation_step(self, batch, index):
        self.seen.append(loss := loss_of(self, batch))
        self.log("val_loss", loss, sync_dist=True, batch_size=1)

    def val_dataloader(self):
        return loader(2, seed=1)


def quiet_trainer(strategy, trainer_class=pl.Trainer, **arguments):
    defaults = {
        "accelerator": rank_device().type,
        "devices": dist.get_world_size() if dist.is_initialized() else 2,
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
    }
    return trainer_class(strategy=strategy, **(defaults | arguments))


def assert_same(actual, expected, tolerance=1e-5, path="result"):
    """Nested containers, with the same keys, types and shapes."""
    if isinstance(expected, dict):
        assert list(map(str, sorted(actual, key=str))) == list(map(str, sorted(expected, key=str))), path
        for key in expected:
            assert_same(actual[key], expected[key], tolerance, f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            assert_same(ours, theirs, tolerance, f"{path}[{index}]")
    elif isinstance(expected, torch.Tensor | float):
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=tolerance, check_device=False, msg=lambda text: f"{path}: {text}"
        )
    else:
        assert actual == expected, path


def has_recent_transformers():
    """Some of its own plans and models differ in older releases, and its expert parallelism is missing there."""
    return compare_version("transformers", operator.ge, "5.27")
