"""A user's training script, which resumes from its last checkpoint, and the mishaps that can befall it."""

import os
import pickle
import resource
import signal
import time
import warnings
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed.run
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from pytorch_lightning.utilities import rank_zero_only
from torch.utils.data import DataLoader

from lightning_zero.comm.sync import timeouts, watchdog
from tests.faults.families import FAMILIES
from tests.faults.nursery import ROOT
from tests.models import Module, batches, loss_of, quiet_trainer

EPOCHS, BATCHES = 3, 4
LAST_SAVED_STEP, MISHAP_STEP = 4, 6
LAST = Path("checkpoints", "last.ckpt")
EVERY_RANK = (0, 1, 2, 3)
SMALL_FILE = 300  # bytes


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise ValueError("the user's own")


def limit_files(on_excess):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, on_excess)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SMALL_FILE, resource.RLIM_INFINITY))


def die_while_writing():
    """The kernel kills a process whose file grows past the limit."""
    limit_files(signal.SIG_DFL)


def fill_the_disk():
    """The kernel lets a write begin, and refuses the rest."""
    limit_files(signal.SIG_IGN)


def wait_for_the_test():
    Path("waiting").touch()
    while not Path("go").exists():
        time.sleep(0.01)


@dataclass(frozen=True)
class Mishap:
    where: str  # "forward", "backward", "step", "save", or "batch end"
    action: object
    ranks: tuple = (1,)
    step: int = MISHAP_STEP


class Victim(Module):
    def __init__(self, net, mishap, workers):
        super().__init__(net)
        self.mishap, self.workers = mishap, workers

    def visit(self, where):
        mishap = self.mishap
        if mishap and mishap.where == where and self.global_step >= mishap.step and self.global_rank in mishap.ranks:
            self.mishap = None
            if "TORCHELASTIC_MAX_RESTARTS" in os.environ:  # once is enough
                Path("struck").touch()
            mishap.action()

    def setup(self, stage):
        self.batches = batches(BATCHES, self.trainer.strategy.distributed_sampler_kwargs["rank"])
        self.net.layers[1].register_forward_pre_hook(self.enter_middle_layer)

    def enter_middle_layer(self, layer, inputs):
        self.visit("forward")
        inputs[0].register_hook(lambda _: self.visit("backward"))

    def train_dataloader(self):
        return DataLoader(range(BATCHES), batch_size=None, num_workers=self.workers)

    def training_step(self, _, index):
        return loss_of(self, self.batches[index])  # Lightning resumes the index, and not the loader

    def on_train_batch_end(self, *_):
        self.visit("batch end")

    def on_save_checkpoint(self, checkpoint):
        self.visit("save")

    def configure_optimizers(self):
        return VisitedSGD(self.parameters(), self.visit)


class VisitedSGD(torch.optim.SGD):
    def __init__(self, parameters, visit):
        super().__init__(parameters, lr=0.05, momentum=0.8, weight_decay=0.02)
        self.visit = visit

    def _init_group(self, *args, **kwargs):
        self.visit("step")
        return super()._init_group(*args, **kwargs)


class Witness(Callback):
    def on_train_start(self, trainer, module):
        print(f"starting at step {trainer.global_step}", flush=True)

    def on_exception(self, trainer, module, exception):
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)  # the log is a file too
        print(f"stopped at step {trainer.global_step} by {type(exception).__name__}", flush=True)


@dataclass(frozen=True)
class Program:
    """Call it in a rank whose working directory is its host's disk."""

    family: str
    mishap: Mishap | None = None
    rescue: str | None = None  # "callback", "last" or "link": how it saves on an exception
    resume: str | None = "last"
    timeout: float = 300
    workers: int = 0
    save_every: int = 1  # epochs
    strategy: dict = field(default_factory=dict)  # more arguments
    trainer: dict = field(default_factory=dict)

    def __call__(self):
        self.become_rank()
        trainer, module = self.build()
        trainer.fit(module, ckpt_path=self.resume)
        torch.save(module.state_dict(), f"weights-{trainer.global_rank}.pt")

    def become_rank(self):
        rank_zero_only.rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))  # read at import
        warnings.filterwarnings("error", ".*runs unsharded")
        watchdog.POLL_SECONDS, timeouts.AFTER_FAILURE_SECONDS = 0.1, 5.0

    def build(self):
        family = FAMILIES[self.family]
        torch.manual_seed(0)
        strategy = family.strategy(timeout=timedelta(seconds=self.timeout), **self.strategy)
        hosts, devices = int(os.environ["HOSTS"]), int(os.environ["DEVICES"])
        arguments = {"max_epochs": EPOCHS, "num_nodes": hosts, "devices": devices, "enable_checkpointing": True}
        trainer = quiet_trainer(strategy, callbacks=[Witness(), *self.checkpoints()], **arguments | self.trainer)
        return trainer, Victim(family.net(), None if Path("struck").exists() else self.mishap, self.workers)

    def checkpoints(self):
        if self.rescue in ("last", "link"):
            last = "link" if self.rescue == "link" else True
            return [ModelCheckpoint(LAST.parent, save_last=last, save_on_exception=True)]
        periodic = ModelCheckpoint(LAST.parent, LAST.stem, every_n_epochs=self.save_every, enable_version_counter=False)
        return [periodic, OnExceptionCheckpoint(LAST.parent)] if self.rescue else [periodic]


def in_turn(programs):
    """Several programs in the same ranks, each in the folder that its key names."""
    home = Path.cwd()
    for folder, program in programs.items():
        (home / folder).mkdir(exist_ok=True)
        os.chdir(home / folder)
        program()
    os.chdir(home)


def script_of(call):
    script = Path(f"train-{os.getpid()}.py").absolute()
    script.write_text(f"import pickle\npickle.loads({pickle.dumps(call)!r})()\n")
    os.environ["PYTHONPATH"] = str(ROOT)
    return str(script)


def torchrun(options, program, fork=True):
    """torchrun itself. Unless told otherwise it forks its ranks, which spares them the imports."""
    torch.distributed.run.main([*options, *(["--start-method=fork", "--run-path"] if fork else []), script_of(program)])
