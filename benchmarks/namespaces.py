"""Two hosts on one Linux machine: network namespaces, joined by a cable that can be slowed down or cut.

It needs root, iproute2 and util-linux. The machine's own network is never touched. A namespace has no name and lasts
only as long as the processes in it, so nothing is left behind, even if this process is killed.
"""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "cable"
_TOOLS = ("unshare", "nsenter", "ip", "tc")


class NoNamespacesError(RuntimeError):
    """This machine, or this user, cannot make them."""


@dataclass(frozen=True)
class Host:
    address: str
    manager: int
    """The id of the idle process that keeps the namespace alive."""

    def command(self, arguments: Sequence[str]) -> list[str]:
        """A command line that runs `arguments` on this host, in the very process that is started."""
        return ["nsenter", f"--net=/proc/{self.manager}/ns/net", *arguments]

    def enter(self) -> None:
        """Move this thread, and those that it starts from now on, to this host."""
        with open(f"/proc/{self.manager}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise NoNamespacesError(f"Cannot enter the namespace: {os.strerror(ctypes.get_errno())}")

    def run(self, line: str) -> None:
        result = subprocess.run(self.command(line.split()), capture_output=True, text=True)
        if result.returncode:
            raise NoNamespacesError(f"`{line}` failed: {result.stderr.strip()}")

    def sent_bytes(self) -> int:
        """All that has left through the cable, with the headers. Ranks of one host reach each other without it."""
        lines = Path(f"/proc/{self.manager}/net/dev").read_text().splitlines()
        counters = dict(line.strip().split(":") for line in lines[2:])
        return int(counters[INTERFACE].split()[8])


@dataclass(frozen=True)
class Link:
    hosts: tuple[Host, Host]

    def environment(self) -> dict[str, str]:
        """What `torch.distributed` needs, on either host, to use the cable. Every port is free there."""
        interfaces = {"GLOO_SOCKET_IFNAME": INTERFACE, "NCCL_SOCKET_IFNAME": INTERFACE}
        return {**interfaces, "MASTER_ADDR": self.hosts[0].address, "MASTER_PORT": "29500"}

    def limit(self, megabits: float | None) -> None:
        """Per second, in each direction. After a pause, 64 KiB or a millisecond's worth may pass at once."""
        burst = max(2**16, int((megabits or 0) * 125))
        self._queue("pfifo limit 10000" if megabits is None else f"tbf rate {megabits}mbit burst {burst} latency 200ms")

    def cut(self) -> None:
        """Drop every packet from now on. Neither side is told, as when a switch fails."""
        self._queue("pfifo limit 0")

    def _queue(self, discipline: str) -> None:
        for host in self.hosts:
            host.run(f"tc qdisc replace dev {INTERFACE} root {discipline}")


@contextmanager
def two_hosts(megabits: float | None = None) -> Iterator[Link]:
    """End the processes that you start on the hosts before you leave."""
    _require_tools()
    with ExitStack() as stack:
        first, second = (Host(f"192.0.2.{number}", stack.enter_context(_namespace())) for number in (1, 2))
        first.run(f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {second.manager}")
        for host in (first, second):
            host.run(f"ip address add {host.address}/24 dev {INTERFACE}")
            host.run(f"ip link set {INTERFACE} up")
            host.run("ip link set lo up")
        link = Link((first, second))
        if megabits is not None:
            link.limit(megabits)
        yield link


def enter_slow_loopback(megabits: float) -> None:
    """Move this thread, and the processes that it starts, to a host whose loopback carries so much a second."""
    _require_tools()
    with _namespace() as manager:
        host = Host("127.0.0.1", manager)
        host.run("ip link set lo up")
        host.run(f"tc qdisc add dev lo root tbf rate {megabits}mbit burst 1mb latency 500ms")
        host.enter()


def why_unavailable() -> str | None:
    """A reason to skip a test, or None."""
    try:
        with two_hosts(megabits=1):
            return None
    except NoNamespacesError as error:
        return str(error)


def _require_tools() -> None:
    if missing := [tool for tool in _TOOLS if shutil.which(tool) is None]:
        raise NoNamespacesError(f"{', '.join(missing)} not found: this needs Linux, with iproute2 and util-linux.")


@contextmanager
def _namespace() -> Iterator[int]:
    """`cat` ends when its input does, and its echo shows that the namespace is there."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec cat"], start_new_session=True, **pipes
    ) as manager:
        try:
            if not manager.stdout.readline():
                raise NoNamespacesError(f"Network namespaces need root. {manager.stderr.read().decode().strip()}")
            yield manager.pid
        finally:
            manager.kill()
