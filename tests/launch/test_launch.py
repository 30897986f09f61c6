import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from multiprocessing import resource_tracker

import psutil
import pytest
import torch

from lightning_zero.launch import RankFailedError, launch

pytestmark = pytest.mark.slow


def chatter(report):
    print("printing must not disturb the messages", flush=True)
    report(f"from {os.environ['RANK']}")
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def fail_on_rank_one(failure, report):
    if os.environ["RANK"] == "1":
        failure()
    threading.Event().wait()


def divide_by_zero():
    return 1 / 0


def die():
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def test_reports_and_results_come_back_by_rank(capfd):
    reports = {}
    assert launch(chatter, 2, reports.__setitem__) == [(0, 2), (1, 2)]
    assert reports == {0: "from 0", 1: "from 1"}
    assert capfd.readouterr() == ("", "")


def describe_process(report):
    return torch.get_num_threads(), torch.distributed.is_initialized(), signal.getsignal(signal.SIGINT)


@pytest.mark.parametrize(("variables", "threads"), [({}, 1), ({"OMP_NUM_THREADS": "2"}, 2)])
def test_a_rank_has_one_thread_by_default_and_ignores_ctrl_c(monkeypatch, variables, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    os.environ.update(variables)
    before = dict(os.environ), signal.getsignal(signal.SIGINT)
    assert launch(describe_process, 1, print) == [(threads, False, signal.SIG_IGN)]
    assert (dict(os.environ), signal.getsignal(signal.SIGINT)) == before


@pytest.mark.parametrize(
    ("failure", "cause"), [(divide_by_zero, "failed.*ZeroDivisionError"), (die, "was killed by SIGKILL.*last words")]
)
def test_a_failing_rank_is_named_and_ends_the_others(failure, cause):
    resource_tracker.ensure_running()  # multiprocessing's helper process, which lasts as long as this one
    earlier_children = set(psutil.Process().children())
    with pytest.raises(RankFailedError, match=f"(?s)Rank 1 {cause}"):
        launch(partial(fail_on_rank_one, failure), 2, print)
    assert set(psutil.Process().children()) <= earlier_children


@pytest.mark.parametrize(("ending", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
@pytest.mark.slow
def test_an_interrupted_demo_leaves_nothing_behind(tmp_path, ending, code):
    with subprocess.Popen(
        [sys.executable, "-m", "lightning_zero", "demo", "--strategy", "ddp", "--devices", "1", "--accelerator", "cpu"],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background would pass its deafness to Ctrl-C on.
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    ) as demo:
        assert any("step" in line for line in demo.stderr)
        children = psutil.Process(demo.pid).children()
        assert len(children) == 2  # the rank, and multiprocessing's resource tracker
        demo.send_signal(ending)
        assert "Traceback" not in demo.stderr.read()
    assert demo.returncode == code
    while any(map(is_alive, children)):
        time.sleep(0.05)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if "_remote_module" not in path.name] == []  # torch 2.8 writes that on import


def is_alive(process):
    """An orphan stays a zombie in a container whose first process reaps nothing."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
