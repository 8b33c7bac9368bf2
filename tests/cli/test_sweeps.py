"""Sweeps, under Hydra's real launchers and sweepers."""

import json
import os

import pytest
import yaml

from tests.support import (
    assert_same_weights,
    cycletrain,
    finish,
    launch,
    refusal,
    saved_config,
    snapshot,
    succeed,
    summary,
    tiny,
    train,
    wandb_runs,
)

QUICK = ("recipe=supervised", "gradients_every=null")
OWN = "+losses.generator.own.loss"
FATES = (f"{OWN}._target_=tests.plugins.Fate",)


@pytest.mark.parametrize("batches", [[], ["hydra.sweeper.max_batch_size=1"]])
def test_each_failure_is_told_as_it_happens_and_the_rest_go_on(tmp_path, photos, batches):
    outcome = cycletrain(
        *tiny(tmp_path, photos, "-m", *QUICK, *FATES, f"{OWN}.fate=crash,diverge,well", *batches)
    )
    order = [
        "fate=crash) failed: ZeroDivisionError: the user's own",
        "Traceback",
        "fate=diverge) failed: Training stopped",
        f"Writing to {tmp_path}/2",
    ]
    assert list(map(outcome.err.index, order)) == sorted(map(outcome.err.index, order))
    assert outcome.status == 1
    best = summary(tmp_path / "2")["psnr"]
    assert f"Best by val/psnr: {best:.6g}. Job 2 (losses.generator.own.loss.fate=well)" in outcome.out
    listed = json.loads(succeed("compare", tmp_path, "--json", "--output", tmp_path / "page.html").out)
    assert ([each["run"][-1] for each in listed["failed"]], len(listed["groups"])) == (["0", "1"], 1)


def test_launching_again_skips_what_finished_and_takes_more_jobs(tmp_path, photos):
    refusal(*tiny(tmp_path, photos, "-m", *QUICK, "seed=1,2", "monitor=val/sism"))
    succeed(*tiny(tmp_path, photos, "-m", *QUICK, "seed=1"))
    before = snapshot(tmp_path / "0")
    said = succeed(*tiny(tmp_path, photos, "-m", *QUICK, "seed=1,2")).out
    assert "Job 0 (seed=1) had finished already" in said
    assert "Job 1 (seed=2) finished" in said
    assert snapshot(tmp_path / "0") == before
    assert "differs in steps" in refusal(*tiny(tmp_path, photos, "-m", *QUICK, "seed=1,2", "steps=5"))


def test_optuna_seeks_the_best_monitor_past_a_diverged_trial(tmp_path, photos):
    words = tiny(tmp_path, photos, "-m", *QUICK, "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid")
    words += (
        *FATES,
        f"{OWN}.fate=diverge,well",
        "optim.generator.learning_rate=0.001,0.5",
        "monitor=val/ssim",
    )
    assert "is to maximize" in refusal(*words, "hydra.sweeper.direction=minimize")
    outcome = succeed(*words, "hydra.sweeper.n_jobs=1")
    assert outcome.err.count(") failed: Training stopped") == 2
    scores = [summary(path.parent)["ssim"] for path in tmp_path.glob("*/summary.json")]
    assert f"Best by val/ssim: {max(scores):.6g}." in outcome.out
    assert max(scores) > min(scores)


def test_tune_losses_searches_the_weights_and_proposes_the_same_trials_again(tmp_path, photos):
    words = tiny(tmp_path, photos, "experiment=tune_losses", "steps=2")
    first = succeed(*words, "hydra.sweeper.n_trials=2").out
    assert "Best by val/ssim" in first
    weights = [saved_config(tmp_path / job)["losses"]["generator"]["dssim"]["weight"] for job in "01"]
    assert weights[0] != weights[1]
    assert f"losses.generator.dssim.weight={weights[1]}" in first
    assert succeed(*words, "hydra.sweeper.n_trials=3").out.count("had finished already") == 2
    assert sorted(path.parent.name for path in tmp_path.glob("*/summary.json")) == ["0", "1", "2"]
    result = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert result["best_value"] == max(summary(tmp_path / job)["ssim"] for job in "012")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_parallel_jobs_divide_the_cores_and_share_nothing(tmp_path, photos, monkeypatch, launcher):
    monkeypatch.delenv("OMP_NUM_THREADS")
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text(
        "# Mine.\n# @package _global_  # so\nn: 3\nseed: ${n}"
    )
    words = (
        f"--config-dir={tmp_path / 'conf'}",
        "+experiment=mine",
        "+metrics.threads._target_=tests.plugins.threads",
    )
    sweep = tmp_path / "sweep"
    done = finish(
        launch(
            *tiny(
                sweep,
                photos,
                "-m",
                f"hydra/launcher={launcher}",
                *QUICK,
                *words,
                "scale=2,5,3",
                "wandb.mode=offline",
            )
        )
    )
    assert (done.status, "Traceback" in done.err) == (2, False), done.err
    assert "Job 1 (scale=5) failed: scale is 5" in done.err
    cores = len(os.sched_getaffinity(0))
    assert [summary(sweep / job)["threads"] for job in "02"] == 2 * [max(cores // min(3, cores), 1)]
    assert [saved_config(sweep / job)["seed"] for job in "02"] == [3, 3]
    (first,), (second,) = (wandb_runs(sweep / job) for job in "02")
    assert (first.display_name, second.display_name, first.run_group) == ("scale=2", "scale=3", "sweep")
    assert first.run_id != second.run_id


@pytest.mark.slow
def test_a_killed_sweep_resumes_to_the_unbroken_one(tmp_path, photos):
    words = (*QUICK, *FATES, "checkpoint_every=2")
    command = tiny(tmp_path / "sweep", photos, "-m", *words, f"{OWN}.fate=well,kill,fine")
    assert finish(launch(*command, KILL="1")).status == -9
    outcome = succeed(*command)
    assert "fate=well) had finished already" in outcome.out
    assert "sweep/1 at step 2 of 4" in outcome.err
    unbroken = train(tmp_path / "unbroken", photos, *words, f"{OWN}.fate=well")
    for job in "012":
        assert_same_weights(tmp_path / "sweep" / job, unbroken)
