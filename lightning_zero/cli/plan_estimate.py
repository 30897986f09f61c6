"""Estimates each strategy's memory and traffic for `plan`.

The model is built on the meta device, and sharded by the same code that training uses.
"""

from __future__ import annotations

import copy
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from lightning_zero.algorithms.catalog import ALGORITHMS, cost_of
from lightning_zero.comm.collectives import Collectives
from lightning_zero.comm.mesh import Mesh, Topology, require_divisor
from lightning_zero.core.footprint import (
    ADAM_MOMENTS,
    Footprint,
    ModelState,
    RunConfig,
    ddp_footprint,
    parameter_bytes,
    sharded_footprint,
    unit_bytes,
)
from lightning_zero.core.layout import SIXTEEN_BITS, BucketEntry, Sharding, plan_buckets
from lightning_zero.core.optim.masters import check_masters
from lightning_zero.core.param_info import ParamInfo, find_new_params
from lightning_zero.core.params.sharded import assign_units
from lightning_zero.core.settings import STAGES, Compression, Settings
from lightning_zero.errors import SetupError
from lightning_zero.parallel import plan_model_parallel
from lightning_zero.parallel.expert.dispatch import default_expert_parallel_size
from lightning_zero.parallel.expert.find import find_experts

_OTHER_WAYS = "give the model as module:callable, or its size as --parameters"


class UnusableModelError(Exception):
    """The model cannot be built or planned for. The message is one line, and is shown to the user."""


def model_of_size(parameters: int) -> nn.Module:
    return nn.ParameterList([torch.empty(parameters, device="meta")])


def build_model(name: str) -> nn.Module:
    """Build the model on the meta device, from `module:callable` or from a Hugging Face name or folder."""
    build = _call if ":" in name and not Path(name).exists() else _from_hugging_face
    try:
        with redirect_stdout(sys.stderr):  # the model's code may print, and stdout may be carrying JSON
            model = build(name)
    except UnusableModelError:
        raise
    except Exception as error:  # the user's code, or transformers, may raise anything
        reason = str(error).strip().partition("\n")[0]
        raise UnusableModelError(f"cannot build {name!r}: {type(error).__name__}: {reason}") from error
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UnusableModelError(f"{name!r} has lazy parameters, whose sizes are unknown before a forward pass")
    if not any(parameter.requires_grad and parameter.numel() for parameter in model.parameters()):
        raise UnusableModelError(f"{name!r} has no parameters to train")
    return model


def _call(name: str) -> nn.Module:
    factory = pkgutil.resolve_name(name)
    if not callable(factory) or isinstance(factory, nn.Module):
        raise UnusableModelError(f"{name!r} must be a function or class that builds the model")
    with torch.device("meta"):
        model = factory()
    if not isinstance(model, nn.Module):
        raise UnusableModelError(f"{name!r} returned a {type(model).__name__}, not a torch.nn.Module")
    return model


def _from_hugging_face(name: str) -> nn.Module:
    """Read only the configuration. Its dtype is ignored, so that `--precision` alone decides the weights' dtype."""
    try:
        import transformers
    except ImportError:
        raise UnusableModelError(
            f"{name!r} is taken for a Hugging Face name, which needs `pip install transformers`"
        ) from None
    library = f"transformers {transformers.__version__}"
    model_type = transformers.PretrainedConfig.get_config_dict(name)[0].get("model_type")
    if model_type is not None and model_type not in transformers.CONFIG_MAPPING:
        raise UnusableModelError(f"{library} has no architecture {model_type!r}. Upgrade it, or {_OTHER_WAYS}")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = getattr(transformers, config.architectures[0], None) if config.architectures else None
    if config.architectures and architecture is None:
        print(
            f"{library} has no class {config.architectures[0]!r}, so this counts the base model without a head. For "
            f"all of it, {_OTHER_WAYS}",
            file=sys.stderr,
        )
    with torch.device("meta"):
        model = architecture(config) if architecture else transformers.AutoModel.from_config(config)
    return model.float()


_4_BIT_BLOCK = 64  # weights that share a float32 scale
USUAL_HOST = 8  # devices per host, assumed when `--shard-size` is not given

# The dtype that each precision casts the weights to. None leaves them as they were built.
WEIGHT_DTYPES: dict[str, torch.dtype | None] = {
    "32-true": None,
    "bf16-mixed": None,
    "16-mixed": None,
    "bf16-true": torch.bfloat16,
    "16-true": torch.float16,
    "64-true": torch.float64,
    "transformer-engine": torch.bfloat16,
    "transformer-engine-float16": torch.float16,
}


@dataclass(frozen=True)
class Question:
    model: str | None  # None for a bare parameter count
    devices: int
    precision: str
    accumulate: int
    master_weights: bool
    memory: int | None
    tensor_parallel_size: int = 1
    tensor_parallel_plan: dict[str, str] | None = None
    expert_parallel_size: int | None = None  # None for the strategy's default
    shard_size: int | None = None
    compression: Compression | None = None
    bagua: bool = False
    offload: bool = False
    lora_rank: int | None = None
    weight_bits: int | None = None
    optimizer_bits: int | None = None
    context_parallel_size: int = 1


@dataclass(frozen=True)
class Answer:
    question: Question
    parameters: int
    trainable_parameters: int
    has_masters: bool
    strategies: dict[str, Footprint]
    gathered_bytes: int | None  # the full size of stage 3's two largest units; None for a bare parameter count
    expert_parallel_size: int

    def fits(self, strategy: str) -> bool | None:
        total = self.strategies[strategy].on_device
        memory = self.question.memory
        return None if total is None or memory is None else total <= memory

    @property
    def fastest_that_fits(self) -> str | None:
        """The strategy that offloads least, then that with the least traffic between hosts, then in total.

        A tie goes to the one that shards least.
        """

        def cost(name: str) -> tuple[int, int, int]:
            each = self.strategies[name]
            return each.offloaded, each.traffic if each.link_traffic is None else each.link_traffic, each.traffic

        return min(filter(self.fits, self.strategies), key=cost, default=None)


def estimate(model: nn.Module, question: Question) -> Answer:
    numel = sum(parameter.numel() for parameter in model.parameters())
    if question.lora_rank is not None:
        numel += _add_adapters(model, question.lora_rank)
    if (dtype := WEIGHT_DTYPES[question.precision]) is not None:
        model.to(dtype)
    if question.weight_bits is not None:
        _quantize(model, question.weight_bits)
    require_divisor("shard_size", question.shard_size or 1, question.devices, "devices")
    # Context parallelism leaves the model state as it is, so its size only has to suit the devices.
    Mesh(Topology(question.tensor_parallel_size, 1, question.context_parallel_size), question.devices, rank=0)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    strategies = {"ddp": ddp_footprint(_lay_out(model, 1, question), question.devices)}
    expert_size = _expert_parallel_size(model, question)
    layouts = {"zero{}": _split(model, question, 1)}
    if expert_size > 1:
        layouts["moe_ep, stage {}"] = _split(model, question, expert_size)
    for name, own in layouts.items():
        strategies |= {name.format(stage): _footprint(own, stage, question) for stage in _stages(question)}
        if question.offload:
            stages = (stage for stage in _stages(question) if stage > 1)
            suffix = "_offload" if name.startswith("zero") else ", offload"
            strategies |= {name.format(stage) + suffix: _footprint(own, stage, question, True) for stage in stages}
    if question.bagua:
        strategies |= _bagua_footprints(strategies["ddp"], trainable, question.devices)
    gathered = sum(unit_bytes(_lay_out(layouts["zero{}"], 3, question).layout)[:2])
    return Answer(
        question,
        parameters=numel,
        trainable_parameters=sum(parameter.numel() for parameter in trainable),
        has_masters=question.master_weights and any(parameter.dtype in SIXTEEN_BITS for parameter in trainable),
        strategies=strategies,
        gathered_bytes=None if question.model is None else gathered,
        expert_parallel_size=expert_size,
    )


def _linear_layers(model: nn.Module) -> list[nn.Module]:
    """Those that peft's `target_modules="all-linear"` and bitsandbytes take: all but a language model's head."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    layers = (each for each in model.modules() if isinstance(each, nn.Linear) or type(each).__name__ == "Conv1D")
    return [layer for layer in layers if layer is not head]


def _add_adapters(model: nn.Module, rank: int) -> int:
    """Freeze the model, give each linear layer LoRA's two matrices, and return their number of elements."""
    if not (layers := _linear_layers(model)):
        raise UnusableModelError("the model has no linear layers for --lora-rank to adapt")
    model.requires_grad_(False)
    for layer in layers:
        for name, size in zip(("lora_A", "lora_B"), layer.get_parameter("weight").shape, strict=True):
            layer.register_parameter(name, nn.Parameter(torch.empty(rank, size, device="meta")))
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def _quantize(model: nn.Module, bits: int) -> None:
    """Put tensors of the size of bitsandbytes' in place of the weights.

    Floats stand for the codes, since both are sharded, and integers for the scales, since neither is.
    """
    for layer in _linear_layers(model):
        weight = layer.get_parameter("weight")
        rows = getattr(layer, "nf", len(weight))  # `Conv1D` is transposed
        scales = -(-weight.numel() // _4_BIT_BLOCK) if bits == 4 else rows
        parts = {"weight": (-(-weight.numel() * bits // 16), torch.float16), "scales": (scales, torch.int32)}
        for name, (numel, dtype) in parts.items():
            setattr(layer, name, nn.Parameter(torch.empty(numel, dtype=dtype, device="meta"), requires_grad=False))


def _stages(question: Question) -> Iterator[int]:
    """Yield the ZeRO stages that accept the requested shard size and compression."""
    for stage in STAGES:
        with suppress(SetupError):
            yield Settings(stage, shard_size=question.shard_size, compression=question.compression).stage


def _expert_parallel_size(model: nn.Module, question: Question) -> int:
    if question.expert_parallel_size is not None:
        return question.expert_parallel_size
    try:
        find_experts(model)
    except SetupError:
        return 1
    data_size = Mesh(Topology(question.tensor_parallel_size), question.devices, rank=0).data_size
    host = question.shard_size or min(USUAL_HOST, question.devices)
    return default_expert_parallel_size(model, data_size, host // question.tensor_parallel_size)


def _split(model: nn.Module, question: Question, expert_size: int) -> nn.Module:
    """Return the model as rank 0 holds it after tensor and expert parallelism are applied."""
    topology = Topology(question.tensor_parallel_size, expert_size)
    if topology == Topology():
        return model
    own = copy.deepcopy(model)
    plan_model_parallel(own, Mesh(topology, question.devices, rank=0), question.tensor_parallel_plan).apply(None)
    return own


def _footprint(model: nn.Module, stage: int, question: Question, offloads: bool = False) -> Footprint:
    state = _lay_out(model, stage, question)
    config = RunConfig(
        stage, question.devices, question.accumulate, full_gradients=question.devices == 1 and not offloads
    )
    config = replace(config, shard_size=question.shard_size, compression=question.compression)
    config = replace(config, offloads_optimizer=offloads, offloads_parameters=offloads)
    footprint = sharded_footprint(state, config)
    if stage > 1:
        return footprint
    # Stage 1 keeps full gradients if the user's training code reads them. We cannot see that code, so assume it does.
    whole = sharded_footprint(state, replace(config, full_gradients=True))
    return replace(footprint, gradients=max(footprint.gradients, whole.gradients))


def _bagua_footprints(ddp: Footprint, trainable: list[nn.Parameter], devices: int) -> dict[str, Footprint]:
    numel = sum(parameter.numel() for parameter in trainable)
    itemsize = trainable[0].element_size()
    costs = {name: cost_of(algorithm(), numel, itemsize, devices) for name, algorithm in ALGORITHMS.items()}
    return {
        f"bagua, {name}": replace(ddp, parameters=ddp.parameters + cost.extra_memory, traffic=cost.traffic)
        for name, cost in costs.items()
    }


def _lay_out(model: nn.Module, stage: int, question: Question) -> ModelState:
    settings = Settings(stage, master_weights=question.master_weights)
    infos = find_new_params(model, [])
    if stage == 3:
        assign_units(model, infos, settings, Collectives.bucket_bytes)
    entries = [
        _entry(info, question) for info in reversed(infos) if info.parameter.requires_grad or info.unit is not None
    ]
    check_masters(entries, infos, settings)
    own, others = parameter_bytes(model)
    return ModelState(
        plan_buckets(entries, Collectives.bucket_bytes, 0, question.devices, question.shard_size),
        own,
        {member.key: ADAM_MOMENTS for member in entries},
        question.master_weights,
        others,
        question.optimizer_bits is not None,
    )


def _entry(info: ParamInfo, question: Question) -> BucketEntry:
    """Describe the parameter for bucketing, assuming that a single Adam trains it. An 8-bit one is tensorwise."""
    trains = info.parameter.requires_grad
    sharding = Sharding.OWNED if question.optimizer_bits and trains else Sharding.SLICED
    return info.entry(max(info.finest_sharding, sharding), (0,), trains)
