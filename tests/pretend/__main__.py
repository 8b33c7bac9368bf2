"""`python -m tests.pretend train ...` is the `cycletrain` command on the pretend device."""

import sys

from cycletrain.cli.main import main
from tests.pretend import pretend_gpu

with pretend_gpu() as device:
    status = main()
print(f"{device.replays} replays, and a peak of {device.memory.peak / 1e6:.2f} MB.", file=sys.stderr)
sys.exit(status)
