"""monitor, patience and max_time."""

import pytest

from tests.support import (
    assert_same_weights,
    metrics,
    refusal,
    succeed,
    summary,
    tiny,
    train,
    wandb_records,
)

QUICK = ("recipe=supervised", "gradients_every=null", "validate_every=1")


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    def words(values, mode):
        monkeypatch.setenv("SCRIPT", values)
        metric = "+metrics.own={_target_:tests.plugins.Scripted,run:'${run_dir}'}"
        return (*QUICK, metric, "monitor=val/own", f"monitor_mode={mode}")

    return words


@pytest.mark.parametrize(("mode", "step", "value"), [("min", 3, 1), ("max", 4, 7)])
def test_the_monitor_decides_best_and_wandbs_summary_across_a_resume(
    tmp_path, photos, scripted, mode, step, value
):
    run = train(tmp_path, photos, *scripted("nan 3 1 7 5 1 0", mode), "wandb.mode=offline")
    succeed("train", f"resume={run}", "steps=6", "trust=true")
    assert (summary(run / "best")["steps"], summary(run / "best")["own"]) == (step, value)
    updates = {
        item.key or item.nested_key[0]: item.value_json
        for each in wandb_records(run)
        for item in each.summary.update
    }
    assert (float(updates["val/own"]), int(updates["best/step"])) == (value, step)
    assert f"The best val/own is {value}, at step {step}." in (run / "report.html").read_text()
    assert "monitor cannot change on resume" in refusal(
        "train", f"resume={run}", "monitor=val/ssim", "trust=true"
    )


def test_patience_counts_across_a_resume_and_stays_ended(tmp_path, photos, scripted):
    run = train(tmp_path, photos, *scripted("1 0 2 2 1 0 5 6 7", "max"), "patience=3")
    again = ("train", f"resume={run}", "steps=8", "trust=true")
    for _ in range(2):
        said = succeed(*again).err
        assert "patience stopped the run at step 6" in said
        assert f"was 2, at step 3. Those weights are in {run / 'best'}." in said
        assert (summary(run)["steps"], summary(run)["stopped_by"]) == (6, "patience")
    assert summary(run / "best")["steps"] == 3
    succeed(*again, "patience=null")
    assert summary(run / "best")["steps"] == 8
    assert "stopped_by" not in summary(run)


def test_fine_tuning_keeps_its_start_as_the_best(tmp_path, photos):
    start = train(tmp_path / "start", photos, *QUICK)
    run = train(tmp_path / "run", photos, *QUICK, f"init_from={start}", "optim.generator.learning_rate=0.5")
    assert summary(run)["psnr"] < summary(start)["psnr"] == pytest.approx(metrics(run)[0]["val/psnr"])
    assert summary(run / "best")["steps"] == metrics(run)[0]["step"] == 0
    assert_same_weights(run / "best", start)


@pytest.mark.parametrize("limit", ["{seconds:0.000001}", "{milliseconds:0.001}"])
def test_max_time_saves_and_the_run_resumes_exactly(tmp_path, photos, limit):
    run = tmp_path / "run"
    assert (
        "max_time stopped the run at step 1" in succeed(*tiny(run, photos, *QUICK, f"max_time={limit}")).err
    )
    succeed("train", f"resume={run}")
    assert (summary(run)["steps"], summary(run)["stopped_by"]) == (2, "max_time")
    succeed("train", f"resume={run}", "max_time=01:00:00:00")
    assert_same_weights(run, train(tmp_path / "unbroken", photos, *QUICK))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["monitor=val/round_trip/ssim"], "which this run does not log"),
        (["monitor=val/sism", "monitor_mode=max"], "The nearest is val/ssim"),
        (["+metrics.mae._target_=torchmetrics.MeanAbsoluteError", "monitor=val/mae"], "no known direction"),
    ],
)
def test_a_monitor_that_cannot_steer_is_refused_before_training(tmp_path, photos, words, message):
    assert message in refusal(*tiny(tmp_path / "run", photos, *QUICK, *words))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("steps", "log_every", "interval"), [(300, 25, 50), (3000, 25, 500), (9000, 30, 500), (90, 7, 21)]
)
def test_a_short_run_gets_a_curve(steps, log_every, interval):
    words = (f"steps={steps}", f"log_every={log_every}", "--cfg", "job", "--resolve")
    assert f"\nvalidate_every: {interval}\n" in succeed("train", *words).out
