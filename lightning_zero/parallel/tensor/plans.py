"""Finds the plans that apply to a model, and resolves them to one rule for each layer.

A plan maps patterns of module names to styles, which are named as in Hugging Face's plans. This file has plans for some
Hugging Face models that lack one. A rule also extends to its layer's LoRA adapters and to layers with tied weights, so
a tied head follows its embedding.
"""

from __future__ import annotations

import difflib
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, StrEnum, auto
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from lightning_zero.errors import SetupError


class Kind(StrEnum):
    """The ways to split a layer, by their names in a plan."""

    COLWISE = "colwise"
    ROWWISE = "rowwise"
    GATHER_OUTPUT = "colwise_gather_output"
    SPLIT_INPUT = "rowwise_split_input"
    VOCABULARY = "embedding_rowwise"
    SUMMED = "replicated_with_grad_allreduce"


class Style(NamedTuple):
    """A parsed style of a plan."""

    kind: Kind
    shares: tuple[int, ...] = (1,)  # the relative widths of fused projections, each of which is split

    def __str__(self) -> str:
        return self.kind if len(self.shares) == 1 else f"packed_colwise:{','.join(map(str, self.shares))}"

    @property
    def splits_outputs(self) -> bool:
        return self.kind in (Kind.COLWISE, Kind.GATHER_OUTPUT)


_OTHER_NAMES = {"colwise_rep": Kind.GATHER_OUTPUT, "rowwise_rep": Kind.SPLIT_INPUT}  # in transformers 4
_PACKED = re.compile(r"packed_colwise(?::([1-9]\d*(?:,[1-9]\d*)*))?")


def parse_style(text: str, where: str) -> Style:
    if packed := _PACKED.fullmatch(text):
        numbers = tuple(map(int, (packed[1] or "2").split(",")))
        return Style(Kind.COLWISE, numbers if len(numbers) > 1 else (1,) * numbers[0])
    try:
        return Style(_OTHER_NAMES.get(text) or Kind(text))
    except ValueError:
        raise SetupError(
            f"{where} has the unknown style {text!r}. `tensor_parallel_plan` takes {', '.join(Kind)}, and for fused "
            "projections packed_colwise:3 (three equal ones) or packed_colwise:4,1,1 (of those widths)."
        ) from None


def check_plan(plan: object, name: str = "tensor_parallel_plan") -> dict[str, str] | None:
    """Check the plan's form and styles, which does not need the model, and return it as a plain dict.

    Any mapping counts, such as Hydra's. So does an integer key, which is how YAML reads the index of a layer.
    """
    if plan is None:
        return None
    rules = list(plan.items()) if isinstance(plan, Mapping) else []
    if not rules or not all((isinstance(key, str) or type(key) is int) and isinstance(x, str) for key, x in rules):
        raise SetupError(
            f'`{name}` must map module names to styles, as in {{"blocks.*.up": "colwise", "blocks.*.down": '
            f'"rowwise"}}, not {plan!r}.'
        )
    for pattern, style in rules:
        parse_style(style, f"`{pattern}` in `{name}`")
    return {str(pattern): style for pattern, style in rules}


_BERT = {
    "embeddings.word_embeddings": "embedding_rowwise",
    "encoder.layer.*.*attention.self.query": "colwise",
    "encoder.layer.*.*attention.self.key": "colwise",
    "encoder.layer.*.*attention.self.value": "colwise",
    "encoder.layer.*.*attention.output.dense": "rowwise",
    "encoder.layer.*.intermediate.dense": "colwise",
    "encoder.layer.*.output.dense": "rowwise",
}
_GPT2 = {
    "wte": "embedding_rowwise",
    "h.*.attn.c_attn": "packed_colwise:3",
    "h.*.attn.c_proj": "rowwise",
    "h.*.crossattention.q_attn": "colwise",
    "h.*.crossattention.c_attn": "packed_colwise:2",
    "h.*.crossattention.c_proj": "rowwise",
    "h.*.mlp.c_fc": "colwise",
    "h.*.mlp.c_proj": "rowwise",
}
_VIT = {
    "layers.*.attention.[qkv]_proj": "colwise",
    "layers.*.attention.o_proj": "rowwise",
    "layers.*.mlp.fc1": "colwise",
    "layers.*.mlp.fc2": "rowwise",
}
_T5 = {
    "embed_tokens": "embedding_rowwise",
    "block.*.layer.*.*Attention.[qkv]": "colwise",
    "block.*.layer.*.*Attention.relative_attention_bias": "colwise",
    "block.*.layer.*.*Attention.o": "rowwise",
    "block.*.layer.*.DenseReluDense.wi": "colwise",
    "block.*.layer.*.DenseReluDense.wi_[01]": "colwise",
    "block.*.layer.*.DenseReluDense.wo": "rowwise",
}
_T5_HEAD = {"lm_head": "colwise_gather_output"}  # since version 1.1 it is not tied to the embedding
_WHISPER = {
    "embed_tokens": "embedding_rowwise",
    "layers.*.*_attn.[qkv]_proj": "colwise",
    "layers.*.*_attn.out_proj": "rowwise",
    "layers.*.fc1": "colwise",
    "layers.*.fc2": "rowwise",
}
_BY_CLASS = {
    **dict.fromkeys(["BertModel", "RobertaModel", "XLMRobertaModel"], _BERT),
    "GPT2Model": _GPT2,
    "ViTModel": _VIT,
    **{f"{family}Stack": _T5 for family in ("T5", "MT5", "UMT5")},
    **{f"{family}ForConditionalGeneration": _T5_HEAD for family in ("T5", "MT5", "UMT5")},
    **dict.fromkeys(["WhisperEncoder", "WhisperDecoder"], _WHISPER),
}


def hugging_face_classes(module: nn.Module) -> list[str]:
    return [cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith("transformers.")]


def known_plan(module: nn.Module) -> dict[str, str] | None:
    return next((_BY_CLASS[name] for name in hugging_face_classes(module) if name in _BY_CLASS), None)


Targets = Mapping[str, nn.Module | nn.Parameter]


class Author(Enum):
    """Who wrote a plan. Only the user's plans get a trial (`trial.py`)."""

    USER = auto()
    LIGHTNING_ZERO = auto()
    HUGGING_FACE = auto()


class Rule(NamedTuple):
    """The style of one module or parameter of the model."""

    name: str
    target: nn.Module | nn.Parameter
    style: Style
    author: Author


def find_rules(model: nn.Module, plan: Mapping[str, str] | None) -> list[Rule]:
    """Return the rules for a model, in the order of its modules.

    The user's plan replaces the plan of any submodel in which it names a layer. Other submodels keep their own.
    """
    plan = check_plan(plan)
    targets = _targets(model, "")
    given = list(_user_rules(plan, targets, "`tensor_parallel_plan`", "")) if plan else []
    rules = {rule.name: rule for rule in given}
    replaced: list[str] = []
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        if (found := _own_plan(module)) is None or prefix.startswith(tuple(replaced)):
            continue
        if any(rule.name.startswith(prefix) for rule in given):
            replaced += [prefix] * (found[1] is not Author.USER)
        else:
            rules = {rule.name: rule for rule in _own_rules(module, prefix, *found)} | rules
    if not rules:
        raise SetupError(_no_plan(model))
    return [rules[name] for name in targets if name in rules]


def generic(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def _targets(module: nn.Module, prefix: str) -> dict[str, nn.Module | nn.Parameter]:
    named = (*module.named_modules(remove_duplicate=False), *module.named_parameters(remove_duplicate=False))
    return {prefix + name: target for name, target in named if name}


def _own_plan(module: nn.Module) -> tuple[Mapping[str, str], Author] | None:
    if known := known_plan(module):
        return known, Author.LIGHTNING_ZERO
    own = inspect.getattr_static(module, "_tp_plan", None)  # wrappers, such as peft's, pass on unknown attributes
    if "PreTrainedModel" not in hugging_face_classes(module):
        return (own, Author.USER) if own else None
    if module.base_model is module:
        own = {**(getattr(module.config, "base_model_tp_plan", None) or {}), **(own or {})}
    return (own, Author.HUGGING_FACE) if own else None


def _own_rules(module: nn.Module, prefix: str, plan: Mapping[str, str], author: Author) -> Iterator[Rule]:
    targets = _targets(module, prefix)
    source = f"the plan of {type(module).__name__}"
    if author is Author.USER:
        checked = check_plan(plan, f"{type(module).__name__}._tp_plan")
        yield from _user_rules(checked or {}, targets, source, prefix)
        return
    for pattern, style in plan.items():
        if "experts" not in pattern.split("."):  # experts are split by expert parallelism, or not at all
            for name in _matches(pattern, targets, prefix, anywhere=False):  # optional layers may have no match
                yield Rule(name, targets[name], _supplied_style(style, f"`{name}` in {source}"), author)


def _supplied_style(text: str, where: str) -> Style:
    try:
        return parse_style(text, where)
    except SetupError:
        raise SetupError(
            f"{where} has the unknown style {text!r}. Replace that plan by a `tensor_parallel_plan` that leaves this "
            'block whole, such as {"mlp.gate_proj": "colwise", "mlp.up_proj": "colwise", "mlp.down_proj": "rowwise"} '
            "for the feed-forward layers alone."
        ) from None


def _user_rules(plan: Mapping[str, str], targets: Targets, source: str, prefix: str) -> Iterator[Rule]:
    patterns: dict[str, str] = {}
    for pattern, style in plan.items():
        names = _matches(pattern, targets, prefix, anywhere=False) or _matches(pattern, targets, prefix, anywhere=True)
        if not names:
            raise SetupError(f"`{pattern}` in {source} matches no module. {_layers_like(pattern, targets)}")
        for name in names:
            if plan[other := patterns.setdefault(name, pattern)] != style:
                raise SetupError(f"`{name}` matches both `{other}` and `{pattern}` in {source}. Give it one style.")
            yield Rule(name, targets[name], parse_style(style, pattern), Author.USER)


def _matches(pattern: str, names: Iterable[str], prefix: str, anywhere: bool) -> list[str]:
    """Return the names that match. A `*` does not cross a dot, and with `anywhere` a matching suffix is enough."""
    wanted = pattern.split(".")

    def fits(name: str) -> bool:
        parts = name.removeprefix(prefix).split(".")
        parts = parts[-len(wanted) :] if anywhere else parts
        return len(parts) == len(wanted) and all(map(fnmatchcase, parts[::-1], wanted[::-1]))

    return list(filter(fits, names))


def _layers_like(pattern: str, targets: Targets) -> str:
    layers = (name for name, target in targets.items() if isinstance(target, nn.Module) and _has_matrix(target))
    names = list(dict.fromkeys(map(generic, layers)))
    names = difflib.get_close_matches(pattern, names, n=12, cutoff=0) if pattern else names[:12]
    return f"The model has {', '.join(f'`{name}`' for name in names) or 'no linear layer or embedding'}."


def _has_matrix(module: nn.Module) -> bool:
    return any(name == "weight" and p.ndim == 2 for name, p in module.named_parameters(recurse=False))


def _no_plan(model: nn.Module) -> str:
    inner = next((part for part in model.modules() if "PreTrainedModel" in hugging_face_classes(part)), model)
    return (
        f"{type(inner).__name__} has no tensor-parallel plan. BERT, RoBERTa, GPT-2, ViT, T5, Whisper and models with "
        'a `_tp_plan` do. For any other, pass one, as in `tensor_parallel_plan={"blocks.*.up": "colwise", '
        f'"blocks.*.down": "rowwise"}}`. {_layers_like("", _targets(model, ""))}'
    )


def is_lora(module: object) -> bool:
    return isinstance(module, nn.Module) and {"base_layer", "lora_A", "lora_B"} <= dict(module.named_children()).keys()


def plain_rules(rule: Rule) -> Iterator[Rule]:
    """Expand a rule into rules for plain layers.

    Of a LoRA adapter's two factors, the one next to the split activation is split in the same way as the base layer.
    """
    layer: Any = rule.target
    if isinstance(layer, nn.Embedding) and rule.style.kind is Kind.ROWWISE:  # torch calls this style rowwise
        yield rule._replace(style=Style(Kind.VOCABULARY))
    elif not is_lora(layer) or rule.style.kind is Kind.SUMMED:
        yield rule
    elif getattr(layer, "lora_variant", None) or not layer.lora_A:
        raise SetupError(
            f"`{rule.name}` has an adapter that cannot be split. Plain LoRA on linear layers can. Use that, or leave "
            "this layer out of a `tensor_parallel_plan`."
        )
    else:
        yield rule._replace(name=f"{rule.name}.base_layer", target=layer.base_layer)
        factor = "lora_B" if rule.style.splits_outputs else "lora_A"
        for adapter, linear in getattr(layer, factor).items():
            yield rule._replace(name=f"{rule.name}.{factor}.{adapter}", target=linear)


def with_tied_layers(model: nn.Module, rules: list[Rule]) -> list[Rule]:
    """Add rules so that a tied head and embedding are both split by token. Refuse other unplanned ties."""
    planned = {id(rule.target) for rule in rules}
    owners = {
        id(parameter): rule
        for rule in rules
        if isinstance(rule.target, nn.Module) and rule.style.kind is not Kind.SUMMED
        for parameter in rule.target.parameters()
    }
    tied = [
        _tied_rule(name, module, owners[id(weight)])
        for name, module in model.named_modules()
        if id(module) not in planned
        and id(weight := dict(module.named_parameters(recurse=False)).get("weight")) in owners
    ]
    return rules + tied


def _tied_rule(name: str, module: nn.Module, other: Rule) -> Rule:
    is_by_token = other.style.kind in (Kind.VOCABULARY, Kind.GATHER_OUTPUT)
    if is_by_token and isinstance(module, nn.Embedding | nn.Linear):
        kind = Kind.VOCABULARY if isinstance(module, nn.Embedding) else Kind.GATHER_OUTPUT
        return Rule(name, module, Style(kind), other.author)
    raise SetupError(
        f"`{name}` shares its weight with `{other.name}`, which is split. Name both in `tensor_parallel_plan`, or "
        "neither."
    )
