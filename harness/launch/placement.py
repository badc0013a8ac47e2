"""Tells each rank of a job where it is, in the variables that DeepSpeed's launcher and torchrun set."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import NamedTuple

Environments = dict[int, dict[str, str]]  # by rank

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"

# Ranks that pose as hosts of their own have nothing but sockets between them.
_NCCL_ON_ONE_MACHINE = {"NCCL_SOCKET_IFNAME": LOOPBACK, "NCCL_IB_DISABLE": "1", "NCCL_NET_PLUGIN": "none"}
# They take turns on the GPU, where further channels only spin, and cannot all listen on the RAS port.
_NCCL_ON_A_SHARED_GPU = {"NCCL_RAS_ENABLE": "0", "NCCL_MAX_NCHANNELS": "1"}


class Seat(NamedTuple):
    node: str
    local_rank: int


def on_nodes(seats: Sequence[Seat], first_node: str) -> Environments:
    """There is no MASTER_PORT: ranks meet through a file, and nothing listens at `first_node`."""
    nodes = list(dict.fromkeys(seat.node for seat in seats))
    environments = {}
    for rank, seat in enumerate(seats):
        neighbours = str(sum(other.node == seat.node for other in seats))
        environments[rank] = {
            "LOCAL_RANK": str(seat.local_rank),
            "LOCAL_SIZE": neighbours,
            "LOCAL_WORLD_SIZE": neighbours,
            "CROSS_RANK": str(nodes.index(seat.node)),
            "CROSS_SIZE": str(len(nodes)),
            "MASTER_ADDR": first_node,
        }
    return environments


def on_shared_gpus(selectors: Sequence[str], first_node: str, is_one_machine: bool) -> Environments:
    """NCCL refuses two ranks on one GPU of one host, so each rank is a host with one GPU: that of its selector."""
    hosts = [Seat(f"rank-{rank}", 0) for rank in range(len(selectors))]
    environments = on_nodes(hosts, first_node)
    for rank, environment in environments.items():
        environment |= {"CUDA_VISIBLE_DEVICES": selectors[rank], "NCCL_HOSTID": hosts[rank].node}
        environment |= _NCCL_ON_A_SHARED_GPU
        if is_one_machine:
            environment |= _NCCL_ON_ONE_MACHINE
    return environments


def on_this_machine(ranks: int, selectors: Sequence[str] = ()) -> Environments:
    """`selectors` pick the job's GPUs, if it has any."""
    if 0 < len(selectors) < ranks:
        dealt = [selectors[rank % len(selectors)] for rank in range(ranks)]
        environments = on_shared_gpus(dealt, "127.0.0.1", is_one_machine=True)
    else:
        environments = on_nodes([Seat("here", rank) for rank in range(ranks)], "127.0.0.1")
    for environment in environments.values():
        environment["GLOO_SOCKET_IFNAME"] = LOOPBACK
        if selectors:  # every rank sees all of the job's GPUs, so that NCCL can go from one to another directly
            environment.setdefault("CUDA_VISIBLE_DEVICES", ",".join(selectors))
    return environments
