import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import psutil
import pytest

from lightning_zero.cli.launch import RankFailedError, launch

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
    os.kill(os.getpid(), signal.SIGKILL)


def test_reports_and_results_come_back_by_rank():
    reports = {}
    assert launch(chatter, 2, reports.__setitem__) == [(0, 2), (1, 2)]
    assert reports == {0: "from 0", 1: "from 1"}


@pytest.mark.parametrize(("failure", "cause"), [(divide_by_zero, "ZeroDivisionError"), (die, "killed by signal 9")])
def test_a_failing_rank_is_named_and_ends_the_others(failure, cause):
    earlier_children = set(psutil.Process().children())
    with pytest.raises(RankFailedError, match=f"(?s)Rank 1 failed.*{cause}"):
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
        [rank] = psutil.Process(demo.pid).children()
        demo.send_signal(ending)
        assert "Traceback" not in demo.stderr.read()
    assert demo.returncode == code
    while is_alive(rank):
        time.sleep(0.05)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def is_alive(process):
    """An orphan stays a zombie in a container whose first process reaps nothing."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
