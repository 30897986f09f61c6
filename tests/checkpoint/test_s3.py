"""Both formats through the real s3fs, against moto's server on loopback."""

import os
import threading
from contextlib import contextmanager, nullcontext
from unittest import mock

import fsspec
import pytest
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins import AsyncCheckpointIO
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lightning_zero import ZeroStrategy
from lightning_zero.cli.main import main
from lightning_zero.testing import RunIf
from tests.checkpoint.tools import assert_same_state, fit, on_rank_0, read, sharded
from tests.ranks import on_ranks

pytestmark = [pytest.mark.slow, RunIf(packages=["s3fs", "moto", "flask", "flask_cors"])]

DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


@pytest.fixture(scope="module")
def endpoint():
    """The server refuses uploads of the key `locked/a.ckpt` but the first, and all below `readonly/`."""
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    moto, uploaded = create_backend_app("s3"), set()

    def application(request, respond):
        key = request["PATH_INFO"].removeprefix("/bucket/")
        if request["REQUEST_METHOD"] == "PUT":
            if key.startswith("readonly/") or (key == "locked/a.ckpt" and key in uploaded):
                request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
                respond("403 Forbidden", [("Content-Length", str(len(DENIED)))])
                return [DENIED]
            uploaded.add(key)
        return moto(request, respond)

    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()


@contextmanager
def connected(endpoint):
    """With these settings, botocore looks for neither credentials nor a region anywhere."""
    options = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
    variables = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    with mock.patch.dict(os.environ, variables), mock.patch.dict(fsspec.config.conf, s3=options):
        files = fsspec.filesystem("s3")
        on_rank_0(files.makedirs, "bucket", True)
        yield files


def keys(files, folder):
    dist.barrier()
    files.invalidate_cache()
    found = [key.removeprefix(f"bucket/{folder}/") for key in files.find(f"bucket/{folder}")]
    dist.barrier()
    return found


def test_model_checkpoint_saves_removes_and_resumes(endpoint, tmp_path):
    def run(strategy, folder, epochs, resume=None, **arguments):
        manager = ModelCheckpoint(f"s3://bucket/{folder}", "{epoch}", save_last=True)
        return fit(
            strategy, resume=resume, max_epochs=epochs, callbacks=manager, enable_checkpointing=True, **arguments
        )

    def body():
        fit("ddp", max_epochs=2).save_checkpoint(tmp_path / "ddp.ckpt")
        with connected(endpoint) as files:
            for name, entries in ("full", 2), ("sharded", 6):
                folder, last = f"{name}[1]", f"s3://bucket/{name}[1]/last.ckpt"
                bystander = f"bucket/{name}1/epoch=0.ckpt"  # what the name would match as a pattern
                on_rank_0(files.pipe_file, bystander, b"mine")
                run(ZeroStrategy(checkpoint_format=name), folder, 1)
                run(ZeroStrategy(3, checkpoint_format=name), folder, 2, last, plugins=AsyncCheckpointIO())
                assert_same_state(read(last), read(tmp_path / "ddp.ckpt"))
                found = keys(files, folder)
                assert {key.partition("/")[0] for key in found} == {"epoch=1.ckpt", "last.ckpt"}
                assert len(found) == entries
                assert files.cat_file(bystander) == b"mine"
            on_rank_0(main, ["merge", last, "s3://bucket/merged[1]/a.ckpt"])
            assert_same_state(read("s3://bucket/merged[1]/a.ckpt"), read(last), 0)
            assert keys(files, "merged[1]") == ["a.ckpt"]
            for strategy, folder in ("ddp", "full[1]"), (sharded(), "sharded[1]"):
                with pytest.warns(match="no last checkpoint") if dist.get_rank() == 0 else nullcontext():
                    assert run(strategy, folder, 0, "last").ckpt_path is None

    on_ranks(body)


def test_formats_replace_each_other_and_refusals_raise(endpoint):
    def body():
        full, in_shards = fit("zero2"), fit(sharded(), max_epochs=2)
        with connected(endpoint) as files:
            url = "s3://bucket/swap/a[1].ckpt"
            for trainer in full, in_shards:
                trainer.save_checkpoint(url)
                assert read(url)["global_step"] == trainer.global_step
                dist.barrier()
            on_rank_0(files.pipe_file, f"{url}/note.txt", b"keep")
            full.save_checkpoint(url)
            assert read(url)["global_step"] == full.global_step
            assert keys(files, "swap") == ["a[1].ckpt", "a[1].ckpt.kept/note.txt"]

            full.save_checkpoint("s3://bucket/locked/a.ckpt")
            for trainer, folder in (full, "locked"), (full, "readonly"), (in_shards, "readonly"):
                with pytest.raises((PermissionError, MisconfigurationException), match="Access Denied"):
                    trainer.save_checkpoint(f"s3://bucket/{folder}/a.ckpt")
            assert read("s3://bucket/locked/a.ckpt")["global_step"] == full.global_step
            assert keys(files, "locked") == ["a.ckpt"]
            assert not keys(files, "readonly")

    on_ranks(body)
