"""What can go wrong around a run, tried on real processes."""

import json
import os
import shutil
import signal
import sys
import time

import pytest
import torch

from tests.support import (
    COMMAND,
    ROOT,
    assert_same_weights,
    finish,
    launch,
    metrics,
    refusal,
    snapshot,
    succeed,
    summary,
    tiny,
    train,
)

EVERY_2 = ("steps=6", "checkpoint_every=2", "log_every=1")


@pytest.mark.slow
def test_a_few_random_kills_resume_to_the_same_run():
    script = [sys.executable, ROOT / "scripts/benchmarks/kill_and_resume.py"]
    outcome = finish(launch("--kills=2", "--recipes=unpaired", command=script))
    assert "2 of 2 resumed to the same" in outcome.err, outcome.err


@pytest.mark.slow
def test_a_live_run_refuses_a_second_process_and_ctrl_c_saves_it(tmp_path, photos):
    run = tmp_path / "run"
    process = launch(
        *tiny(run, photos, "steps=100000", "checkpoint_every=2", "compile=false", "wandb.mode=offline")
    )
    try:
        while not (run / "summary.json").exists():
            assert process.poll() is None
            time.sleep(0.1)
        for words in (("train", f"resume={run}"), tiny(run, photos)):
            assert "Another process is training" in refusal(*words)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does, to wandb's service too.
    finally:
        stopped = finish(process, 60)
    assert stopped.status == 130
    assert (
        f"saved at step {summary(run)['steps']}. Continue with: cycletrain train resume={run}" in stopped.err
    )


@pytest.mark.parametrize("fault", ["full", "unwritable"])
@pytest.mark.slow
def test_a_disk_that_takes_nothing_leaves_the_checkpoint_whole(tmp_path, photos, fault):
    run = train(tmp_path / "run", photos, *EVERY_2)
    before = (run / "last.ckpt").read_bytes()
    if fault == "full":  # A limit on a file's size fails a write just as a full disk does.
        limit = f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, [{len(before) // 2}] * 2)"
        command = [sys.executable, "-c", f"{limit}; import cycletrain.__main__"]
    else:
        run.chmod(0o555)
        command = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0) + COMMAND
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    outcome = finish(launch("train", f"resume={run}", "steps=10", command=command))
    run.chmod(0o755)
    assert (outcome.status, "Traceback" in outcome.err) == (2, False), outcome.err
    assert f"error: {run}" in outcome.err
    assert "cannot be written: " in outcome.err
    assert (run / "last.ckpt").read_bytes() == before
    assert not list(run.glob(".*.partial"))
    succeed("train", f"resume={run}", "steps=10")
    assert [row["step"] for row in metrics(run)] == list(range(1, 11))


@pytest.mark.parametrize("damage", ["truncated", "one bit", "empty", "missing"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, photos, damage):
    whole = train(tmp_path / "whole", photos, *EVERY_2)
    run = shutil.copytree(whole, tmp_path / "run")
    content = bytearray((run / "last.ckpt").read_bytes())
    content[len(content) // 2] ^= 1
    (run / "last.ckpt").write_bytes(content[: {"truncated": 9000, "empty": 0}.get(damage)])
    if damage == "missing":
        (run / "last.ckpt").unlink()
    said = succeed("train", f"resume={run}").err
    assert f"warning: {run / 'last.ckpt'} is " in said
    assert "Falling back to previous.ckpt, of step 4." in said
    assert_same_weights(run, whole)
    assert torch.cuda.is_available() or metrics(run) == metrics(whole)
    assert [torch.load(run / f"{name}.ckpt")["global_step"] for name in ("previous", "last")] == [4, 6]
    for name in ("previous", "last"):
        (run / f"{name}.ckpt").write_bytes(b"junk")
    assert f"init_from={run}" in refusal("train", f"resume={run}")


@pytest.mark.slow
def test_running_out_of_memory_names_the_keys(tmp_path, photos):
    term = "+losses.generator.own.loss={_target_:tests.plugins.OnOneRank,at:[3]}"
    outcome = finish(launch(*tiny(tmp_path, photos, *EVERY_2, term), FAULT="0:memory"))
    assert (outcome.status, "Traceback" in outcome.err) == (2, False)
    assert "GPU has run out of memory. Raise accumulate (now 1)" in outcome.err
    assert "batch_size (4), patch_size (12)" in outcome.err
    succeed("train", f"resume={tmp_path}", "trust=true", "accumulate=2")


@pytest.mark.skipif(sys.platform != "linux", reason="finds wandb's service through /proc")
@pytest.mark.slow
def test_training_outlives_wandbs_service(tmp_path, photos, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # Or it shares the service of an earlier test.
    term = "+losses.generator.own.loss={_target_:tests.plugins.KillsChildren,at:[2]}"
    outcome = finish(launch(*tiny(tmp_path, photos, *EVERY_2, term, "wandb.mode=offline")))
    assert "killed a child" in outcome.err
    assert (outcome.status, summary(tmp_path)["steps"]) == (0, 6), outcome.err
    assert "warning: wandb could not" in outcome.err


def test_the_best_weights_are_kept_beside_the_last(tmp_path, photos):
    """The rate is so high by the end that the last weights are ruined."""
    words = (
        "steps=6",
        "validate_every=2",
        "optim.generator.schedule._target_=tests.plugins.ruinous",
        "recipe=supervised",
    )
    run = train(
        tmp_path / "run",
        photos,
        *words,
        "~optim.generator.schedule.shape",
        "~optim.generator.schedule.warmup",
    )
    scores = {row["step"]: row["val/psnr"] for row in metrics(run) if "val/psnr" in row}
    assert summary(run / "best")["steps"] == max(scores, key=scores.get) == 4
    scored = json.loads(succeed("evaluate", run / "best", photos, "--json").out)["images"]["chelsea"]
    assert scored["psnr"] == summary(run / "best")["psnr"] > summary(run)["psnr"] + 1
    succeed("train", f"resume={run}", "trust=true", "steps=8", f"run_dir={tmp_path / 'copy'}")
    assert set(snapshot(tmp_path / "copy/best").values()) == set(snapshot(run / "best").values())
