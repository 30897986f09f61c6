"""How ranks that all run on this machine find each other, and how several of them share one GPU."""

import os
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist

LOOPBACK = "127.0.0.1"

# Ranks that share a GPU pose as different hosts. These turn off every transport between hosts but loopback sockets.
_NCCL_SOCKETS_ONLY = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def network_identity() -> tuple[str, ...]:
    """A value that is equal for processes with one loopback interface. Containers may share a host name without it."""
    if sys.platform != "linux":
        return (socket.gethostname(),)
    return socket.gethostname(), Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")


def has_nccl() -> bool:
    """Whether NCCL ranks can run here. One GPU is enough for any number of them."""
    return dist.is_available() and dist.is_nccl_available() and torch.cuda.device_count() > 0


def shares_gpus(world_size: int) -> bool:
    return 0 < torch.cuda.device_count() < world_size


def gpu_of(rank: int) -> torch.device:
    return torch.device("cuda", rank % torch.cuda.device_count())


def rank_environment(inherited: dict[str, str], rank: int, world_size: int) -> dict[str, str]:
    """Return a rank's inherited environment, plus the variables that keep its connections on the loopback interface.

    Gloo and NCCL would otherwise choose an interface by the host's name or its network cards. The user's own choice
    wins, except where ranks share a GPU.
    """
    interface = {"win32": None, "linux": "lo"}.get(sys.platform, "lo0")
    defaults = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface} if interface else {}
    if not shares_gpus(world_size):
        return defaults | inherited
    # NCCL refuses two ranks on one GPU only if they are also on one host, and it takes the host from this variable.
    return inherited | _NCCL_SOCKETS_ONLY | {"NCCL_HOSTID": f"lightning-zero-rank-{rank}"}
