"""Where ranks that all run on this machine find each other."""

import socket
import sys

LOOPBACK = "127.0.0.1"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def gloo_on_loopback() -> dict[str, str]:
    """For the environment. Gloo would otherwise resolve the host's name, which may fail."""
    interface = {"win32": None, "linux": "lo"}.get(sys.platform, "lo0")
    return {"GLOO_SOCKET_IFNAME": interface} if interface else {}
