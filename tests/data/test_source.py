import sys

from tests.support import finish, launch

FORKS = """
import os, threading, torch
from cycletrain.data.source import in_parallel

os.sched_getaffinity = lambda _: range(8)
row, together = torch.ones(20_000), threading.Barrier(8)
torch.set_num_threads(16)
torch.get_num_threads()  # As any real work does. Otherwise torch mends its pool itself, at the fork.

def work(_):
    together.wait()
    return len(torch.stack([row, row]))

for _ in range(10):
    if os.fork() == 0:
        try:
            print(sum(in_parallel(work, range(8), "", [])), flush=True)
        finally:
            os._exit(0)
    os.wait()
"""


def test_threads_can_use_torch_at_once_in_a_forked_process():
    outcome = finish(launch(command=[sys.executable, "-W", "ignore", "-c", FORKS], cold=True))
    assert outcome.err.split() == ["16"] * 10
