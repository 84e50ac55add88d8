"""Gives each rank its device, and joins the ranks into a process group on loopback."""

import os
import shutil
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from warpdecode.engine.process.pipes import MEETING_TIMEOUT_S, RankPipes
from warpdecode.model.parallel import Rank
from warpdecode.protocol import StartupError

_LOOPBACK = "127.0.0.1"
_SHARED_MEMORY_BYTES = 1 << 30  # What NVIDIA advises for NCCL. Docker's default is 64 MiB.
# Ranks may finish loading far apart. A dead or stalled one is for the server to notice.
_TIMEOUT = timedelta(hours=6)
# So that ranks outlive one that gives up on symmetric memory, for which they wait at the store.
_STORE_TIMEOUT = timedelta(seconds=MEETING_TIMEOUT_S / 2)


def own_device(device: torch.device, rank: Rank) -> torch.device:
    """Rank n takes the nth visible GPU. On the CPU, the ranks divide the cores."""
    if rank.size == 1:
        return device
    if device.type == "cpu":
        torch.set_num_threads(max(torch.get_num_threads() // rank.size, 1))
        return device
    if (num_gpus := torch.cuda.device_count()) < rank.size:
        raise StartupError(
            f"--tensor-parallel-size {rank.size} needs {rank.size} GPUs, and found {num_gpus}. "
            "Lower it, or show more with `docker run --gpus all` or CUDA_VISIBLE_DEVICES."
        )
    if (num_bytes := shutil.disk_usage("/dev/shm").total) < _SHARED_MEMORY_BYTES:
        raise StartupError(
            f"Several GPUs need 1 GiB of shared memory, and /dev/shm has {num_bytes >> 20} MiB. "
            "Add --shm-size=1g --ulimit memlock=-1 to `docker run`."
        )
    torch.cuda.set_device(rank.index)
    return torch.device("cuda", rank.index)


@contextmanager
def deadline() -> Iterator[None]:
    """SIGALRM ends a rank that hangs, even if it holds the GIL. The server then says why."""
    signal.alarm(MEETING_TIMEOUT_S)
    try:
        yield
    finally:
        signal.alarm(0)


@deadline()
def join_group(device: torch.device, rank: Rank, peers: RankPipes) -> None:
    """The group is the process's, and lasts until it ends."""
    if rank.size == 1:
        return
    interface = _loopback_interface()
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = interface
    os.environ["NCCL_NET"] = "Socket"  # Keeps it off InfiniBand. NVLink and PCIe carry the data.
    os.environ["NCCL_RAS_ENABLE"] = "0"  # That service wants a fixed port.
    is_gpu = device.type == "cuda"
    try:
        dist.init_process_group(
            "nccl" if is_gpu else "gloo",
            store=_store(peers),
            rank=rank.index,
            world_size=rank.size,
            timeout=_TIMEOUT,
            device_id=device if is_gpu else None,
        )
        _check_sum(device, rank)
        torch.cuda.empty_cache()
    except dist.DistBackendError as error:
        if "NVLS" not in str(error):
            raise
        raise StartupError(
            "NCCL cannot use the NVSwitches' multicast (NVLS). Restart NVIDIA Fabric Manager on "
            "the host, or set NCCL_NVLS_ENABLE=0 to sum over plain NVLink. "
            f"It reports: {' '.join(str(error).split())}"
        ) from None


def _check_sum(device: torch.device, rank: Rank) -> None:
    """NCCL picks its algorithm by size, so a GPU's sum is as large as a long prefill's."""
    values = torch.arange(2**25 if device.type == "cuda" else 2**10, device=device).float() % 251
    rank.finish_sum(x := values + rank.index)
    if not torch.equal(x, values * rank.size + sum(range(rank.size))):
        raise StartupError(f"Rank {rank.index} got a wrong sum. NCCL_DEBUG=INFO may say why.")


def _store(peers: RankPipes) -> TCPStore:
    if peers.rank:
        return TCPStore(_LOOPBACK, peers.receive(), timeout=_STORE_TIMEOUT)
    listener = socket.create_server((_LOOPBACK, 0))  # A store's own would be on every interface.
    port = listener.getsockname()[1]
    store = TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    store.set_timeout(_STORE_TIMEOUT)
    peers.send(port)
    return store


def _loopback_interface() -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == _LOOPBACK for address in addresses):
            return name
    raise StartupError(f"The ranks meet at {_LOOPBACK}, which no network interface has.")
