"""Processes that fork from one that has done the imports, and that end as Python does.

Those of `multiprocessing` skip `atexit` and the destructors, which is where a failed rank is most likely to hang.
"""

import contextlib
import ctypes
import gc
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
NETWORK_NAMESPACE = 0x40000000


class Nursery:
    def __init__(self):
        environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._server = subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, env=environment, **pipes)

    def start(self, call, log, environment, folder, host=None):
        """Run `call()` in a session of its own, on `host` or else on this machine's network."""
        return Process(
            self, self.ask("start", pickle.dumps(call), log, environment, folder, host and host.manager), log
        )

    def ask(self, *request):
        pickle.dump(request, self._server.stdin)
        self._server.stdin.flush()
        return pickle.load(self._server.stdout)

    def end_all(self):
        self.ask("end_all")

    def close(self):
        self._server.communicate()


class Process:
    def __init__(self, nursery, pid, log):
        self._nursery, self.pid, self._log = nursery, pid, log

    @property
    def output(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    @property
    def code(self):
        """None while it runs."""
        return self._nursery.ask("code", self.pid)

    def send(self, number):
        """To its children too, as a terminal or a scheduler would."""
        self._nursery.ask("send", self.pid, number)


def wait_for(processes, seconds=120):
    """Their exit codes. If some still run after `seconds`, fail with their stacks."""
    deadline = time.monotonic() + seconds
    while None in (codes := [process.code for process in processes]):
        if time.monotonic() > deadline:
            for process in processes:
                process.send(signal.SIGUSR2)
            time.sleep(1)
            raise TimeoutError(f"Exit codes after {seconds} s: {codes}\n{outputs(processes)}")
        time.sleep(0.05)
    return codes


def wait_until(condition, processes, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, outputs(processes)
        assert all(process.code is None for process in processes), outputs(processes)
        time.sleep(0.05)


def outputs(processes):
    return "\n".join(f"--- process {number}\n{process.output}" for number, process in enumerate(processes))


class Children:
    """The server's side."""

    def __init__(self):
        self._codes = {}

    def add(self, pid):
        self._codes[pid] = None
        return pid

    def code(self, pid):
        if self._codes[pid] is None and (status := os.waitpid(pid, os.WNOHANG))[0]:
            self._codes[pid] = os.waitstatus_to_exitcode(status[1])
        return self._codes[pid]

    def send(self, pid, number):
        if self.code(pid) is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, number)

    def end_all(self):
        for pid in self._codes:
            if self.code(pid) is None:
                self.send(pid, signal.SIGKILL)
                os.kill(pid, signal.SIGKILL)  # it may not have its session yet
                os.waitpid(pid, 0)
        self._codes = {}


def serve(requests, replies):
    """Returns in each child, with what it is to do."""
    children = Children()
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            name, *arguments = pickle.load(requests)
            if name != "start":
                reply = getattr(children, name)(*arguments)
            elif pid := os.fork():
                reply = children.add(pid)
            else:
                return arguments
            pickle.dump(reply, replies)
    children.end_all()
    os._exit(0)


def be_child(call, log, environment, folder, manager):
    import faulthandler

    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it
    with open(os.devnull) as nothing, open(log, "a") as file:
        for target, source in enumerate((nothing, file, file)):
            os.dup2(source.fileno(), target)
    faulthandler.register(signal.SIGUSR2)
    if manager is not None:
        with open(f"/proc/{manager}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), NETWORK_NAMESPACE) == 0
    os.environ.update(environment)
    os.chdir(folder)
    pickle.loads(call)()


if __name__ == "__main__":
    with open(os.dup(1), "wb", buffering=0) as replies:
        os.dup2(2, 1)
        import torch._dynamo  # noqa: F401  (every optimizer imports it)

        import tests.faults.program  # noqa: F401

        gc.freeze()  # or each child copies the whole heap as it ends
        task = serve(sys.stdin.buffer, replies)
    be_child(*task)
