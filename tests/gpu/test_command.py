"""`scripts/check-gpu` goes on after a failure, keeps its time, and writes what it found."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def check_gpu(*words):
    command = [sys.executable, ROOT / "scripts/check_gpu.py", "--cpu", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_failed_check_does_not_stop_the_next(tmp_path):
    for name in ("T91", "BSD200", "Set5"):
        (tmp_path / name / "HR").mkdir(parents=True)
    done = check_gpu(tmp_path / "out.json", "--data", tmp_path, "--only", "speedrun_gpu", "supervised")
    report = json.loads((tmp_path / "out.json").read_text())
    failed, passed = report["checks"]
    assert (done.returncode, report["passed"], report["rehearsal"]) == (1, False, True)
    assert (failed["status"], passed["status"]) == ("failed", "passed")
    assert "holds no PNG" in failed["log"]
    assert passed["figures"]["captured"]
    assert "| supervised | passed |" in done.stdout


def test_a_check_that_outlasts_the_time_is_ended(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import check_gpu as script

    assert script.run("resume", ["--cpu"], script.time.monotonic() + 0.5, {}).status == "timed out"


def test_an_output_that_cannot_be_written_is_refused_at_once(tmp_path):
    done = check_gpu(tmp_path / "nowhere/out.json")
    assert done.returncode == 2
    assert "cannot be written" in done.stderr
