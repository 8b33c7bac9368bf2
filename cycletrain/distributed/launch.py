"""Forming a cluster from processes that torchrun or SLURM has started."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

from cycletrain.distributed.cluster import Cluster
from cycletrain.distributed.heartbeat import heartbeat
from cycletrain.errors import Refusal, first_line

_TO_MEET = timedelta(minutes=10)
# Long, because the others wait while the leader validates. Deaths are the heartbeat's business.
_TO_WAIT = timedelta(hours=2)


def was_launched() -> bool:
    return _place() is not None


@contextmanager
def joined() -> Iterator[Cluster]:
    """For a process that `was_launched`."""
    cluster = _place()
    assert cluster is not None
    try:
        store = _meet(cluster)
    except (RuntimeError, ValueError) as error:
        raise Refusal(
            f"Rank {cluster.rank} of {cluster.size} could not meet the others: {first_line(error)}"
        ) from error
    with connected(store, cluster):
        yield cluster


def _place() -> Cluster | None:
    variables = os.environ
    if "RANK" in variables and "MASTER_ADDR" in variables:
        rank, size, local_rank = variables["RANK"], variables.get("WORLD_SIZE"), variables.get("LOCAL_RANK")
    elif "SLURM_PROCID" in variables and not _in_slurms_shell():
        rank, local_rank = variables["SLURM_PROCID"], variables.get("SLURM_LOCALID")
        size = variables.get("SLURM_STEP_NUM_TASKS") or variables.get("SLURM_NTASKS")
    else:
        return None
    return Cluster(int(rank), int(size), int(local_rank or 0)) if size and int(size) > 1 else None


def _in_slurms_shell() -> bool:
    """A batch script or an interactive shell has the whole allocation's variables, but is one process."""
    batch = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    return batch or os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")


def _meet(cluster: Cluster) -> dist.Store:
    if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        # Lightning's SLURMEnvironment as a whole refuses --ntasks, and gives a job's steps one port.
        first_node = SLURMEnvironment.resolve_root_node_address(
            os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
        )
        step = ".".join(os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        os.environ.setdefault("MASTER_ADDR", first_node)
        os.environ.setdefault("MASTER_PORT", str(15_000 + zlib.crc32(step.encode()) % 10_000))
    store, _, _ = next(dist.rendezvous("env://", cluster.rank, cluster.size, timeout=_TO_MEET))
    # torchrun keeps its store when it restarts the job.
    return dist.PrefixStore(f"cycletrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


@contextmanager
def connected(
    store: dist.Store, cluster: Cluster, clean_up: Callable[[], None] = lambda: None
) -> Iterator[None]:
    backend = "gloo"
    if torch.cuda.is_available():
        # SLURM may show each task only its own GPU.
        torch.cuda.set_device(cluster.local_rank % torch.cuda.device_count())
        backend = "cpu:gloo,cuda:nccl"
    with heartbeat(store, cluster.rank, cluster.size, clean_up):
        with cluster.working():
            dist.init_process_group(
                backend, timeout=_TO_WAIT, world_size=cluster.size, rank=cluster.rank, store=store
            )
        try:
            yield
        finally:
            with suppress(RuntimeError):
                dist.destroy_process_group()
