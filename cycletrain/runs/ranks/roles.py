"""The whole life of a process that a launcher has started: rank 0 leads, and the others follow."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress

from cycletrain.errors import Refusal
from cycletrain.runs.agenda import Agenda
from cycletrain.runs.job import explaining_memory, prepare, receive
from cycletrain.runs.ranks.cluster import Cluster, SharedRefusal
from cycletrain.runs.ranks.launch import joined
from cycletrain.runs.trainer import fit


def take_part(command: Callable[[Cluster | None], None], words: list[str]) -> int:
    """`command` is what a lone process would do. Only the leader does it, so only it reads any config."""
    with joined() as cluster:
        with cluster.working():
            # srun also serves to start unrelated runs side by side.
            separate = "RANK" not in os.environ and any(each != words for each in cluster.gather(words))
        if not separate:
            return _follow(cluster) if cluster.rank else _lead(cluster, command)
    command(None)
    return 0


def _lead(cluster: Cluster, command: Callable[[Cluster], None]) -> int:
    status = 2
    try:
        command(cluster)
        status = 0
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else 2
        raise
    finally:
        cluster.dismiss(status)
    return status


def _follow(cluster: Cluster) -> int:
    logging.getLogger("cycletrain").setLevel(logging.ERROR)
    try:
        while True:
            with suppress(SharedRefusal), cluster.working():  # The leader reports it.
                order = receive(cluster)
                if isinstance(order, int):
                    return order
                with explaining_memory(order.settings):
                    job = prepare(order, cluster)
                    with cluster.together():
                        pass  # The leader takes the run folder.
                    fit(job, Agenda(job, None))
    except Refusal as refusal:
        raise Refusal(f"On rank {cluster.rank}: {refusal}") from refusal
