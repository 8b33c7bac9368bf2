"""A user's own datasets, metrics, callbacks and loggers, and `cycletrain.train`."""

import os
import signal
import time

import hydra
import numpy as np
import pytest
import torch
import wandb
from omegaconf import OmegaConf
from skimage.metrics import mean_squared_error

import cycletrain
from cycletrain.config.defaults import CONF_DIR, default_config, displace_rivals
from cycletrain.images.pixels import to_tensor
from cycletrain.images.read import read_image
from cycletrain.runs.metrics_file import read_rows
from tests.gpu.support import LEAN, SMALL
from tests.recipes import own
from tests.support import (
    TINY,
    assert_same_training,
    assert_same_weights,
    finish,
    launch,
    metrics,
    refusal,
    succeed,
    summary,
    tiny,
    train,
    wandb_history,
    weights,
)

DENOISING = (
    *LEAN,
    "scale=1",
    "color=rgb",
    "+data.dataset._target_=tests.recipes.own.NoisyCrops",
    "batch_size=4",
)


def on_items(folder, *words):
    return ("train", f"run_dir={folder}", "wandb.mode=disabled", *DENOISING, *words)


@pytest.fixture(autouse=True)
def unseen():
    own.SEEN.clear()


def test_a_dataset_trains_a_denoiser_and_resumes_exactly(tmp_path):
    words = (
        "steps=60",
        "checkpoint_every=50",
        "+data.val_dataset={_target_:tests.recipes.own.NoisyCrops,length:2}",
    )
    for name in ("run", "resumed"):
        succeed(*on_items(tmp_path / name, *words))
    assert summary(tmp_path / "run")["psnr"] > summary(tmp_path / "run")["bicubic_psnr"] + 0.5
    assert {own.SEEN[index] for index in range(2, 12)} <= {40, 41, 42}  # Twenty passes, twice.
    (tmp_path / "resumed/previous.ckpt").replace(tmp_path / "resumed/last.ckpt")
    succeed("train", f"resume={tmp_path / 'resumed'}", "trust=true")
    assert_same_weights(tmp_path / "resumed", tmp_path / "run")


def test_workers_load_the_same_batches_and_may_change_on_resume(tmp_path):
    succeed(*on_items(tmp_path / "alone", "steps=8"))
    own.SEEN.clear()
    succeed(*on_items(tmp_path / "workers", "steps=8", "checkpoint_every=5", "data.workers=2"))
    assert own.SEEN.total() < 8  # The 32 training items were loaded in other processes.
    assert_same_weights(tmp_path / "workers", tmp_path / "alone")
    (tmp_path / "workers/previous.ckpt").replace(tmp_path / "workers/last.ckpt")
    assert (
        "at step 5" in succeed("train", f"resume={tmp_path / 'workers'}", "trust=true", "data.workers=1").err
    )
    assert_same_weights(tmp_path / "workers", tmp_path / "alone")


def test_an_item_that_fails_in_a_worker_is_named_and_the_step_before_it_is_saved(tmp_path):
    words = "data.dataset._target_=tests.recipes.own.OneBadCrop", "batch_size=1", "checkpoint_every=1"
    said = refusal(*on_items(tmp_path, "steps=11", "data.workers=1", *words))
    assert "OneBadCrop fails on its item 9" in said and "Traceback" not in said
    order = list(np.random.default_rng([0, 0]).permutation(11))
    assert summary(tmp_path)["steps"] == order.index(8) > 0  # Item 6 is held out, so item 9 is the ninth.


@pytest.mark.slow
def test_a_signal_to_the_workers_too_saves_the_run(tmp_path):
    process = launch(*on_items(tmp_path, "steps=100000", "compile=false", "data.workers=1"))
    try:
        while process.poll() is None and len(read_rows(tmp_path / "metrics.csv")) < 2:
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGTERM)  # As a scheduler does.
    finally:
        stopped = finish(process, 60)
    assert stopped.status == 143, stopped.err
    assert f"saved at step {summary(tmp_path)['steps']}" in stopped.err


def test_a_dataset_feeds_a_graph(tmp_path, gpu, traced_only):
    succeed(*on_items(tmp_path / "fast", "steps=8", "precision=fp32", "compile=true"))
    succeed(*on_items(tmp_path / "plain", "steps=8", "precision=fp32", "fast=false"))
    assert summary(tmp_path / "fast")["captured"]
    assert_same_training(tmp_path / "fast", tmp_path / "plain")


def test_a_recipe_needs_neither_images_nor_a_generator(tmp_path):
    words = [
        "recipe=supervised",
        "recipe._target_=tests.recipes.own.Regression",
        "~losses.generator",
        "steps=150",
    ]
    words += ["+networks.line={_target_:torch.nn.Linear,in_features:1,out_features:1}", "max_norm=null"]
    words += ["+losses.line.mse={of:fit,loss:{_target_:torch.nn.MSELoss}}", "+optim.line.learning_rate=0.2"]
    words += ["+data.dataset._target_=tests.recipes.own.Points", "wandb.mode=disabled", f"run_dir={tmp_path}"]
    assert cycletrain.train(words).scores["val/error"] < 0.02
    assert float(weights(tmp_path)["line"]["weight"]) == pytest.approx(2, abs=0.05)
    assert "val/error" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("+data.dataset.factor=255", "but images must be floats from 0 to 1"),
        ("+data.dataset.length=0", "is empty"),
        ("scale=2", "gives pairs of 20x20 and 20x20 pixels, but scale is 2"),
        ("data.hr=photos", "data.hr is for folders"),
        ("+metrics.psnr._target_=tests.recipes.own.largest_error", "needs another name"),
        ("+metrics.linear_psnr._target_=tests.recipes.own.largest_error", "needs another name"),
        ("+metrics.made_lr._target_=tests.recipes.own.largest_error", "needs another name"),
        ("+metrics.rows._target_=tests.recipes.own.total_variation", "metrics.rows must make one number"),
        ("+callbacks.bar._target_=lightning.pytorch.callbacks.TQDMProgressBar", "has its own progress bar"),
        ("+callbacks.net._target_=torch.nn.ReLU", "must be a lightning.pytorch Callback"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, word, message):
    assert message in refusal(*on_items(tmp_path / "run", "steps=2", word))
    assert not (tmp_path / "run").exists()


def test_what_a_callback_gives_the_loggers_joins_the_row(tmp_path):
    monitor = "+callbacks.rates._target_=lightning.pytorch.callbacks.LearningRateMonitor"
    succeed(*on_items(tmp_path, "steps=4", "log_every=2", monitor))
    rows = metrics(tmp_path)
    assert [row["step"] for row in rows] == [1, 2, 4]
    assert all(row["lr-Adam"] == row["train/generator/learning_rate"] for row in rows[1:])


def test_a_metric_that_a_resume_adds_joins_the_others(tmp_path):
    succeed(*on_items(tmp_path, "steps=1", "+metrics.mse._target_=torchmetrics.MeanSquaredError"))
    added = "+metrics.mae._target_=torchmetrics.MeanAbsoluteError"
    succeed("train", f"resume={tmp_path}", "trust=true", "steps=2", added)
    assert {"val/mse", "val/mae"} <= metrics(tmp_path)[-1].keys()


def test_metrics_are_of_the_validation_images(tmp_path, photos):
    words = ["+metrics.mse._target_=torchmetrics.MeanSquaredError", "color=rgb", "validate_every=2"]
    run = train(tmp_path, photos, *LEAN, *words, "+metrics.worst._target_=tests.recipes.own.largest_error")
    hr = read_image(photos / "chelsea.png")[:100, :114]
    model = cycletrain.Model(run)
    output = model.upscale(cycletrain.Model("bicubic", scale=2).downscale(hr))
    assert summary(run)["mse"] == pytest.approx(mean_squared_error(output / 255, hr / 255), rel=0.01)
    worst = (to_tensor(output, "rgb") - to_tensor(hr, "rgb")).abs().max()
    assert metrics(run)[-1]["val/worst"] == pytest.approx(float(worst), abs=1 / 255)


def test_callbacks_see_the_scores_and_can_stop_the_run(tmp_path, photos):
    stock = "lightning.pytorch.callbacks"
    words = [
        f"+callbacks.stop={{_target_:{stock}.EarlyStopping,monitor:val/psnr,mode:max,min_delta:9,patience:1}}"
    ]
    words += [f"+callbacks.keep={{_target_:{stock}.ModelCheckpoint,monitor:val/ssim,mode:max}}"]
    words += ["+callbacks.own._target_=tests.recipes.own.Counts", "steps=20", "validate_every=3"]
    said = succeed(*tiny(tmp_path, photos, *LEAN, *words)).err
    assert "stopped the run at step 6" in said
    assert (summary(tmp_path)["steps"], own.SEEN["validations"]) == (6, 2)
    assert own.SEEN["psnr"] == pytest.approx(summary(tmp_path)["psnr"])
    assert 0 < metrics(tmp_path)[0]["train/largest"] < metrics(tmp_path)[0]["train/generator/grad_norm"]
    (kept,) = tmp_path.glob("checkpoints/*.ckpt")
    succeed("evaluate", kept, photos)


def test_tensorboard_gets_every_row(tmp_path, photos):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = "+loggers.board={_target_:lightning.pytorch.loggers.TensorBoardLogger,save_dir:'${run_dir}'}"
    run = train(tmp_path, photos, *LEAN, board, "log_every=2")
    events = EventAccumulator(str(run / "lightning_logs/version_0")).Reload()
    found = {event.step: event.value for event in events.Scalars("train/generator/loss")}
    assert found == pytest.approx({row["step"]: row["train/generator/loss"] for row in metrics(run)})
    assert events.Scalars("val/ssim")[0].value == pytest.approx(summary(run)["ssim"])


def test_train_leaves_the_callers_hydra_wandb_and_random_state_alone(tmp_path, photos):
    (tmp_path / "theirs.yaml").write_text("answer: 42\n")
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nsteps: 3\n")
    words = [*TINY, *SMALL, f"data.hr={photos}", f"run_dir={tmp_path / 'run'}", "wandb.mode=offline"]
    with (
        hydra.initialize_config_dir(str(tmp_path), version_base="1.2"),
        wandb.init(dir=tmp_path, mode="offline") as own_run,
    ):
        drawn = torch.get_rng_state()
        result = cycletrain.train([*words, "experiment=mine"], config_dir=tmp_path)
        assert (hydra.compose("theirs").answer, wandb.run) == (42, own_run)
        assert torch.equal(drawn, torch.get_rng_state())
        wandb.log({"later": 1})
    assert result.run_dir == tmp_path / "run"
    assert result.scores["val/psnr"] == summary(result.run_dir)["psnr"]
    assert [row["_step"] for row in wandb_history(result.run_dir)] == [1, 3]
    assert [row["later"] for row in wandb_history(tmp_path)] == [1]
    with pytest.raises(ValueError, match="The nearest valid key is steps"):
        cycletrain.train(["stpes=3"])


def test_the_defaults_are_those_that_hydra_composes():
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        assert default_config() == OmegaConf.to_container(displace_rivals(hydra.compose("train")))


@pytest.mark.parametrize("generator", ["small", "edsr", "rrdb"])
def test_scale_1_restores_at_the_same_size(tmp_path, photos, generator):
    run = train(
        tmp_path / "run",
        photos,
        *SMALL,
        f"generator={generator}",
        "scale=1",
        "degradation=classic",
        "steps=2",
    )
    image = read_image(photos / "coffee.png")
    assert (
        cycletrain.Model(run).upscale(image).shape
        == cycletrain.Model(run).downscale(image).shape
        == image.shape
    )
    assert "Name them with --lr" in refusal("evaluate", run, photos)
    succeed("evaluate", run, photos, "--lr", photos)
