"""`devices=N` on one machine: this process leads, and PyTorch starts the others."""

import ctypes
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes
from tqdm import tqdm

from cycletrain.distributed.cluster import Cluster
from cycletrain.distributed.launch import connected
from cycletrain.errors import Refusal

_PR_SET_PDEATHSIG = 1


@contextmanager
def spawned(size: int, follow: Callable[[Cluster], int]) -> Iterator[Cluster]:
    """The others run `follow`, and end with the block.

    Not torchrun's agent, under which the caller would be no rank: a sweep and `cycletrain.train` need one.
    """
    if torch.cuda.is_available() and size > torch.cuda.device_count():
        raise Refusal(f"devices is {size}, but {torch.cuda.device_count()} GPUs are visible. Lower devices.")
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(max(torch.get_num_threads() // size, 1))
        meeting = f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='cycletrain-'))}/meeting"
        store = dist.FileStore(meeting, -1)
        stack.enter_context(_on_loopback())
        with _without_the_callers_script():
            given = size, meeting, torch.get_num_threads(), follow
            followers = start_processes(_take_part, given, nprocs=size - 1, join=False).processes

        @stack.callback
        def end() -> None:
            """They write nothing, so nothing is lost."""
            for follower in followers:
                follower.kill()
                follower.join()

        while store.add("arrived", 0) < size - 1:
            if not all(follower.is_alive() for follower in followers):
                raise Refusal("One of the run's processes ended before it had started.")
            time.sleep(0.05)
        cluster = Cluster(0, size)
        with connected(store, cluster, end):
            try:
                yield cluster
            finally:
                # NCCL shuts down cleanly only if all ranks do so together.
                cluster.dismiss(0)
                if not cluster.in_step:
                    end()


def _take_part(index: int, size: int, meeting: str, threads: int, follow: Callable[[Cluster], int]) -> None:
    torch.set_num_threads(threads)
    # tqdm's own lock is a semaphore, which is reported as leaked when this process is killed.
    tqdm.set_lock(threading.RLock())
    # As under torchrun, for a user's code that asks.
    os.environ.update(RANK=str(index + 1), LOCAL_RANK=str(index + 1), WORLD_SIZE=str(size))
    cluster, store = Cluster(index + 1, size, index + 1), dist.FileStore(meeting, -1)
    store.add("arrived", 1)
    try:
        with connected(store, cluster):
            _outlive_the_leader()
            sys.exit(follow(cluster))
    except (Refusal, OSError) as refusal:
        print(f"error: {refusal}", file=sys.stderr)
    except Exception:  # PyTorch would keep it in a file, for a parent that does nothing but wait.
        traceback.print_exc()
    sys.exit(2)


def _outlive_the_leader() -> None:
    """For long enough to say so. PyTorch has asked for a SIGINT at its death, which would end us silently."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(0))


@contextmanager
def _without_the_callers_script() -> Iterator[None]:
    """A spawned process would run it again, and followers need nothing of it."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Processes of one machine need open no port to the network."""
    loopback = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    if not loopback or "GLOO_SOCKET_IFNAME" in os.environ:
        yield
        return
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    try:
        yield
    finally:
        del os.environ["GLOO_SOCKET_IFNAME"]
