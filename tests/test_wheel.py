import os
import subprocess
import sys

import pytest

from tests.support import ROOT, TINY, summary


@pytest.mark.slow
def test_the_installed_command_trains_outside_the_checkout(tmp_path):
    # By way of the source archive, so that a file missing from either would show.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "-t", site, wheel], check=True
    )
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    script = "from cycletrain.config.defaults import CONF_DIR; print(CONF_DIR, end='')"
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True, **outside)
        == f"{site}/cycletrain/conf"
    )
    subprocess.run([site / "bin/cycletrain", "train", "steps=2", "run_dir=run", *TINY], check=True, **outside)
    assert summary(tmp_path / "run")["steps"] == 2
