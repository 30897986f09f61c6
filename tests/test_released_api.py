"""What programs written against a release rely on. Later releases may add to it, and change none of it.

`released_api/VERSION.json` is what `python -m tests.test_released_api` printed at that release. Never edit one.
"""

import argparse
import importlib
import inspect
import json
from pathlib import Path
from unittest import mock

import pytest

from lightning_zero.cli.main import main

MODULES = [f"lightning_zero{suffix}" for suffix in ("", ".pytorch", ".moe", ".algorithms", ".testing")]
NAMESPACES = ["pytorch_lightning", "lightning.pytorch"]
RELEASES = {path.stem: json.loads(path.read_text()) for path in Path(__file__).with_name("released_api").glob("*.json")}

# Users get objects of these classes without importing them.
RESULTS = {
    "placement": ["split_dim", "split_size", "replica_group", "replica_size"],
    "record": ["collectives", "names", "clear"],
    "memory.sharded": ["parameters", "gradients", "optimizer_state", "total", "traffic", "link_traffic"],
}


def is_ours(value):
    return getattr(value, "__module__", "").startswith("lightning_zero")


def signature_of(function):
    """A list of [name, kind, default]. Functions as defaults go by their names."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else describe_default(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def describe_default(value):
    return getattr(value, "__name__", None) or repr(value)


def members_of(cls):
    """The public names that our classes among its bases define."""
    return sorted({name for base in filter(is_ours, cls.__mro__) for name in vars(base) if not name.startswith("_")})


def describe_names():
    """Each public name's signature, or None where it is not a function or class of ours."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}:{name}"] = signature_of(value) if is_ours(value) else None
            for member in members_of(value) if is_ours(value) and inspect.isclass(value) else ():
                method = getattr(value, member)
                found[f"{module.__name__}:{name}.{member}"] = (
                    signature_of(method) if inspect.isroutine(method) else None
                )
    return found


def describe_strategies():
    """What each registered name builds."""
    found = {}
    for namespace in NAMESPACES:
        registry = importlib.import_module(namespace).strategies.StrategyRegistry
        for name in (name for name, entry in registry.items() if is_ours(entry["strategy"])):
            strategy = registry.get(name)
            assert isinstance(strategy, importlib.import_module(namespace).strategies.DDPStrategy)
            found[f"{namespace}:{name}"] = [
                type(strategy).__name__,
                getattr(strategy, "stage", None),
                strategy._start_method,
            ]
    return found


def describe_flags():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        main([])
    (commands,) = (action.choices for action in parse.call_args.args[0]._actions if action.choices)
    return {
        f"{command} {flag}": {
            "nargs": action.nargs,
            "default": action.default,
            "required": action.required,
            "choices": action.choices and list(action.choices),
        }
        for command, parser in commands.items()
        for action in parser._actions
        for flag in action.option_strings or [action.metavar]
    }


# The old limit ended jobs that were merely slow.
CORRECTED_DEFAULTS = [("rank_timeout", "datetime.timedelta(seconds=20)", "None")]


def breaches(released, current):
    """Why a call that suited the released signature could fail, or mean something else."""
    by_name = {name: (kind, default) for name, kind, default in current}
    positional = [[name for name, kind, _ in each if kind.startswith("POSITIONAL")] for each in (released, current)]
    if positional[1][: len(positional[0])] != positional[0]:
        yield f"positional arguments {positional[0]} became {positional[1]}"
    for name, kind, default in released:
        if kind.startswith("VAR") and kind not in (kind for kind, _ in by_name.values()):
            yield f"*{name} is gone"
        elif (name, default, by_name.get(name, [None])[-1]) in CORRECTED_DEFAULTS:
            continue
        elif not kind.startswith("VAR") and (name not in by_name or default not in (None, by_name[name][1])):
            yield f"{name}={default} became {by_name.get(name)}"
    for name in by_name.keys() - {name for name, _, _ in released}:
        if by_name[name][1] is None and not by_name[name][0].startswith("VAR"):
            yield f"{name} is new and required"


@pytest.mark.parametrize("release", RELEASES)
def test_names_and_arguments(release):
    for name, released in RELEASES[release]["names"].items():
        module, _, path = name.partition(":")
        value = importlib.import_module(module)
        assert path.partition(".")[0] in value.__all__, name
        for part in path.split("."):
            value = getattr(value, part)
        assert released is None or list(breaches(released, signature_of(value))) == [], name


@pytest.mark.parametrize("release", RELEASES)
def test_strategy_names(release):
    released, current = RELEASES[release]["strategies"], describe_strategies()
    assert {name: current.get(name) for name in released} == released


@pytest.mark.parametrize("release", RELEASES)
def test_command_flags(release):
    current = describe_flags()
    for flag, released in RELEASES[release]["flags"].items():
        assert current[flag] | {"choices": None} == released | {"choices": None}, flag
        assert current[flag]["choices"] is None or set(released["choices"]) <= set(current[flag]["choices"]), flag
    assert [flag for flag in current.keys() - RELEASES[release]["flags"].keys() if current[flag]["required"]] == []


def test_attributes_of_results_and_the_plugin():
    from lightning_zero import placement
    from lightning_zero.testing import mock_backend
    from tests.models import Module, quiet_trainer

    with mock_backend() as record:
        trainer = quiet_trainer("zero2", max_steps=1)
        trainer.fit(module := Module())
    results = {
        "placement": placement(module.net.last.bias),
        "record": record,
        "memory.sharded": trainer.strategy.memory.sharded,
    }
    assert [(key, name) for key, names in RESULTS.items() for name in names if not hasattr(results[key], name)] == []
    assert trainer.strategy.memory.ddp.total > 0
    assert record.collectives[0]._fields == ("name", "numel", "dtype")
    assert importlib.import_module("lightning_zero.testing.plugin").pytest_collection_modifyitems


@pytest.mark.parametrize(
    ("changed", "is_breach"),
    [
        (lambda a, b=1, c=3, *, key=2, more=4: None, False),
        (lambda a, b=1, key=2: None, False),
        (lambda a, c=3, b=1, *, key=2: None, True),
        (lambda a, *, b=1, key=2: None, True),
        (lambda a, b=5, *, key=2: None, True),
        (lambda a, b=1: None, True),
        (lambda a, b=1, *, key=2, more: None, True),
    ],
)
def test_the_check_tells_additions_from_breaches(changed, is_breach):
    assert any(breaches(signature_of(lambda a, b=1, *, key=2: None), signature_of(changed))) == is_breach


if __name__ == "__main__":
    sections = {"names": describe_names(), "strategies": describe_strategies(), "flags": describe_flags()}
    entries = {
        title: ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in section.items())
        for title, section in sections.items()
    }
    print("{\n" + ",\n".join(f'"{title}": {{\n{lines}\n}}' for title, lines in entries.items()) + "\n}")
