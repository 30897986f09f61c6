"""``python -m lightning_zero merge``: converts a sharded checkpoint into one file."""

import argparse
import pickle
from functools import partial

from lightning_zero.checkpoint.merging import merge_checkpoint, merge_weights
from lightning_zero.checkpoint.reader import ShardedCheckpoint
from lightning_zero.checkpoint.storage import StoragePath
from lightning_zero.errors import SetupError

SUMMARY = "turn a sharded checkpoint into DDP's file, or into safetensors weights"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="DIR", help="a sharded checkpoint: a path or an fsspec URL")
    parser.add_argument("target", metavar="FILE", help="a new file; NAME.safetensors gets the weights alone")
    parser.add_argument(
        "--trust", action="store_true", help="unpickle any object in it, as `weights_only=False` does: it can run code"
    )
    parser.set_defaults(run=partial(run, parser))


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    problem = f"{arguments.source} could not be merged"
    try:
        _merge(StoragePath(arguments.source), StoragePath(arguments.target), arguments.trust)
    except pickle.UnpicklingError:
        parser.error(f"{problem}: it holds other objects than tensors and plain values. If you trust it, pass --trust.")
    except (SetupError, OSError, ImportError, ValueError) as error:  # fsspec raises the last two for a bad protocol
        parser.error(f"{problem}: {error}")
    print(f"Wrote {arguments.target}")


def _merge(source: StoragePath, target: StoragePath, trust: bool) -> None:
    if not source.is_directory():
        raise SetupError("it is one file already." if source.files.exists(source.path) else "it does not exist.")
    if target.files.exists(target.path):
        raise SetupError(f"{target} exists. Remove it, or choose another name.")
    merge = merge_weights if target.path.endswith(".safetensors") else merge_checkpoint
    merge(ShardedCheckpoint(source), target, weights_only=not trust)
