import shutil

import pytest
import torch
import yaml

from cycletrain.runs.metrics_file import MetricsFile
from tests.support import (
    NARROW,
    assert_same_weights,
    cycletrain,
    finish,
    launch,
    metrics,
    needed_folders,
    refusal,
    snapshot,
    succeed,
    summary,
    tiny,
    train,
    wandb_history,
    wandb_records,
    weights,
)

CONSTANT = [f"optim.{role}.schedule.shape=constant" for role in ("generator", "degenerator")]
SIGNAL_AT_7 = "+losses.generator.own.loss={_target_:tests.plugins.Signalling,at:[7]}"
OWN_GENERATOR = ("generator._target_=tests.plugins.Tiny", "~generator.width", "~generator.depth")


@pytest.fixture
def run(tmp_path, photos):
    return train(tmp_path / "run", photos, "scale=2", "color=rgb", "generator=edsr", "generator.depth=1")


def assert_same_run(first, second):
    assert_same_weights(first, second)
    assert [row["step"] for row in metrics(first)] == [row["step"] for row in metrics(second)]
    if not torch.cuda.is_available():
        assert metrics(first) == metrics(second)


@pytest.mark.parametrize(
    "words",
    [
        ["recipe=cycle", "ema_decay=0.9", "precision=fp16", "degenerator.width=8"],
        ["recipe=supervised", *OWN_GENERATOR],
        ["recipe=dual", "accumulate=2", "color=rgb", "degenerator=linear", "precision=bf16"],
        ["recipe=few_pairs", "color=rgb"],
        ["recipe=unpaired", "precision=fp16", "critic.width=4"],
        ["recipe=adversarial", "critic.width=4", "losses.critic.r1.every=3"],
        ["recipe=supervised", "degradation=classic"],
    ],
)
def test_a_run_stopped_in_mid_batch_resumes_to_the_unbroken_one(tmp_path, photos, monkeypatch, words):
    words = [
        *(() if OWN_GENERATOR[0] in words else NARROW),
        *words,
        *needed_folders(words, photos),
        SIGNAL_AT_7,
        "steps=12",
        "log_every=5",
        "gradients_every=4",
    ]
    unbroken = train(tmp_path / "unbroken", photos, *words)
    with monkeypatch.context() as patch:
        patch.setenv("SEND_SIGNAL", "SIGINT")
        stopped = cycletrain(*tiny(tmp_path / "run", photos, *words))
    assert stopped.status == 130
    assert f"cycletrain train resume={tmp_path / 'run'} trust=true" in stopped.err
    assert summary(tmp_path / "run")["steps"] == (4 if "accumulate=2" in words else 7)
    succeed("train", f"resume={tmp_path / 'run'}", "trust=true")
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.parametrize(
    ("name", "status", "every"), [("SIGTERM", 143, 4), ("SIGKILL", -9, 4), ("SIGKILL", -9, 50)]
)
@pytest.mark.slow
def test_a_killed_process_resumes_to_the_unbroken_run(tmp_path, photos, name, status, every):
    words = [SIGNAL_AT_7, "steps=12", "log_every=2", f"checkpoint_every={every}"]
    killed = finish(launch(*tiny(tmp_path / "run", photos, *words, "wandb.mode=offline"), SEND_SIGNAL=name))
    assert killed.status == status, killed.err
    succeed("train", f"resume={tmp_path / 'run'}", "trust=true")
    assert_same_run(tmp_path / "run", train(tmp_path / "unbroken", photos, *words))
    assert len({path.name for path in tmp_path.glob("run/wandb/offline-*/*.wandb")}) == 1  # run-<id>.wandb


def test_a_finished_run_extends_in_the_same_wandb_run(tmp_path, photos):
    run = train(tmp_path / "run", photos, *CONSTANT, "wandb.mode=offline", "log_every=4")
    succeed("train", f"resume={run}", "steps=8")
    assert_same_weights(run, train(tmp_path / "long", photos, *CONSTANT, "steps=8"))
    assert [row["_step"] for row in wandb_history(run)] == [1, 4, 8]
    assert len({record.run.run_id for record in wandb_records(run) if record.HasField("run")}) == 1
    assert yaml.safe_load((run / "config.yaml").read_text())["steps"] == 8


def test_the_loss_scale_and_skipped_steps_carry_over(tmp_path, photos):
    nan = "+losses.generator.own.loss={_target_:tests.plugins.NotANumber,at:[2,6]}"
    run = train(tmp_path, photos, "precision=fp16", nan)
    succeed("train", f"resume={run}", "steps=8", "trust=true")
    assert (summary(run)["skipped_steps"], summary(run)["loss_scale"]) == (2, 16384)


def test_optimiser_state_in_another_memory_order_resumes_the_same(run, tmp_path):
    other = shutil.copytree(run, tmp_path / "other")
    checkpoint = torch.load(other / "last.ckpt")
    for state in checkpoint["optimizer_states"][0]["state"].values():
        state.update({key: value.contiguous() for key, value in state.items()})
    torch.save(checkpoint, other / "last.ckpt")
    for folder in (run, other):
        succeed("train", f"resume={folder}", "steps=8")
    assert_same_weights(run, other)


def test_the_first_command_can_be_repeated_with_resume_added(run, photos):
    succeed(*tiny(run, photos, "scale=2", "generator=edsr", "generator.depth=1", "steps=6", f"resume={run}"))
    assert summary(run)["steps"] == 6


def test_cfg_prints_the_saved_config_with_the_overrides(run):
    words = ("train", f"resume={run}", "steps=9", "generator.residual_scale=1.0", "--cfg", "job")
    config = yaml.safe_load(succeed(*words).out)
    assert (config["steps"], config["scale"], config["generator"]["depth"]) == (9, 2, 1)


def test_a_complete_run_only_has_its_results_restored(run):
    before = weights(run), summary(run), metrics(run)
    (run / "summary.json").unlink()
    assert "already made its 4 steps" in succeed("train", f"resume={run}").err
    torch.testing.assert_close(weights(run), before[0], rtol=0, atol=0)
    assert (summary(run), metrics(run)) == before[1:]


def test_run_and_images_may_move_and_the_original_stays(run, tmp_path, photos):
    before = snapshot(run)
    moved = shutil.copytree(photos, tmp_path / "moved")
    succeed("train", f"resume={run}", f"run_dir={tmp_path / 'fork'}", f"data.hr={moved}", "steps=6")
    assert [row["step"] for row in metrics(tmp_path / "fork")] == [1, 4, 6]
    assert snapshot(run) == before
    (moved / "camera.png").unlink()
    assert "not the ones this run was trained on" in refusal(
        "train", f"resume={tmp_path / 'fork'}", "steps=8"
    )


def test_changes_that_cannot_resume_are_refused_by_name(run):
    before = snapshot(run)
    for override, message in [
        ("scale=4", "scale cannot change on resume: the run has 2, not 4."),
        ("seed=1", "seed cannot change"),
        ("generator=small", "generator._target_ cannot change"),
        ("recipe=dual", "recipe._target_ cannot change"),
        ("losses.generator.cycle.weight=3", "losses.generator.cycle.weight cannot change"),
        ("~losses.generator.cycle", "losses.generator.cycle.weight cannot change"),
        (f"init_from={run}", "Give one of them"),
        ("steps=2", "has already made 4"),
        ("+stpes=9", "nearest valid key is steps"),
    ]:
        assert message in refusal("train", f"resume={run}", override)
    assert snapshot(run) == before


def test_what_is_not_a_whole_run_is_refused(run, tmp_path):
    assert "it does not exist" in refusal("train", f"resume={tmp_path / 'nothing'}")
    assert "it has no config.yaml" in refusal("train", f"resume={tmp_path}")
    assert f"Did you mean resume={run}?" in refusal("train", f"resume={run / 'last.ckpt'}")
    (run / "last.ckpt").write_bytes((run / "last.ckpt").read_bytes()[:9000])
    assert "last.ckpt is damaged" in refusal("train", f"resume={run}")
    (run / "last.ckpt").unlink()
    assert f"init_from={run}" in refusal("train", f"resume={run}")


def test_half_a_line_in_the_csv_is_dropped(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,a\n10,0.5\n20,0.25\n3")
    MetricsFile(tmp_path / "metrics.csv", 10).append(20, {"b": 2})
    assert metrics(tmp_path) == [{"step": 10, "a": 0.5}, {"step": 20, "b": 2}]


class TestInitFrom:
    FROZEN = ("optim.generator.learning_rate=0", "optim.degenerator.learning_rate=0")

    @pytest.mark.parametrize("model", ["", "last.ckpt"])
    def test_the_model_brings_its_weights_architecture_scale_and_colour(self, run, tmp_path, photos, model):
        tuned = train(tmp_path / "tuned", photos, f"init_from={run / model}", *self.FROZEN, "ema_decay=0.9")
        assert_same_weights(tuned, run)
        assert [row["step"] for row in metrics(tuned)] == [0, 1, 4]

    def test_a_weights_file_starts_one_network_at_a_lower_rate(self, run, tmp_path, photos):
        tuned = train(tmp_path / "tuned", photos, f"init_from={run / 'generator.safetensors'}", "steps=1")
        assert metrics(tuned)[1]["train/generator/learning_rate"] == 2e-4
        torch.testing.assert_close(
            weights(tuned)["generator"], weights(run)["generator"], rtol=0, atol=2.1e-4
        )
        shutil.rmtree(run)
        succeed("train", f"resume={tuned}", "steps=2")

    def test_overrides_apply_to_the_saved_network(self, run, tmp_path, photos):
        tuned = train(tmp_path / "tuned", photos, f"init_from={run}", "generator.residual_scale=0.5")
        node = yaml.safe_load((tuned / "config.yaml").read_text())["generator"]
        assert (node["_target_"], node["depth"], node["residual_scale"]) == (
            "cycletrain.networks.EDSR",
            1,
            0.5,
        )

    def test_a_new_kind_of_degenerator_starts_fresh(self, run, tmp_path, photos):
        said = succeed(*tiny(tmp_path / "tuned", photos, f"init_from={run}", "degenerator=linear")).err
        assert "no degenerator of this kind, so that starts untrained" in said
        assert list(weights(tmp_path / "tuned")["degenerator"]) == ["weight"]

    def test_a_choice_that_the_weights_do_not_fit_is_refused(self, run, tmp_path, photos):
        words = tiny(tmp_path / "tuned", photos, f"init_from={run}")
        assert "scale is 4, but" in refusal(*words, "scale=4")
        assert "does not fit the generator (Compact): it has no body.0.weight" in refusal(
            *words, "generator=small"
        )
        assert "conv_first.weight has shape" in refusal(*words, "generator=edsr", "generator.width=8")
