"""Ends this process when another rank has gone silent.

A rank that dies closes its sockets, and gloo notices. A machine that freezes or loses power closes nothing,
and NCCL would wait in any case.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

from cycletrain.distributed.cluster import LOST

PATIENCE = 60
"""In beats of a second, not by the clock, so that a job that is suspended as a whole can go on."""


@contextmanager
def heartbeat(store: dist.Store, rank: int, size: int, clean_up: Callable[[], None]) -> Iterator[None]:
    over, own = threading.Event(), store.clone()  # type: ignore[attr-defined]
    own.set_timeout(timedelta(seconds=PATIENCE))
    alive = threading.Semaphore(0)
    with suppress(RuntimeError):  # At once, or a rank that froze in its first second would seem yet to start.
        own.add(f"beats/{rank}", 1)

    def beat() -> None:
        """Each rank watches the next. One that has yet to start is waited for by the rendezvous."""
        last = 0
        while not over.wait(1):
            try:
                own.add(f"beats/{rank}", 1)
                seen = own.add(f"beats/{(rank + 1) % size}", 0)
            except RuntimeError:
                continue
            if seen == 0 or seen != last:
                alive.release()
            last = seen

    def watch() -> None:
        """In a thread of its own, because asking a frozen store never returns."""
        missed = 0
        while not over.is_set():
            missed = 0 if alive.acquire(timeout=1) else missed + 1
            if missed >= PATIENCE:
                print(f"error: {LOST}", file=sys.stderr, flush=True)
                clean_up()
                os._exit(2)

    threads = [threading.Thread(target=target, daemon=True) for target in (beat, watch)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        over.set()
        threads[0].join(1)
