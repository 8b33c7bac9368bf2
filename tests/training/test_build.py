"""`cycletrain.build`: a recipe and its data under Lightning's own Trainer. The command is the oracle."""

import copy
import json

import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.amp import GradScaler

import cycletrain
from tests.support import (
    NARROW,
    TINY,
    metrics,
    needed_folders,
    succeed,
    summary,
    train,
    wandb_history,
    weights,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(LeafSpec|in eval mode|than the logging interval|GPU available"
    "|exists and is not empty|pre-optimization)"
)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
QUIET |= {"enable_progress_bar": False, "accelerator": "cpu"}
COMMON = (*NARROW, "steps=6", "validate_every=4", "precision=fp32")
OWN = "recipe=supervised", "recipe._target_=tests.recipes.own.{}"


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def build(photos, *words):
    return cycletrain.build([f"data.hr={photos}", *TINY, *COMMON, *words])


def fit(photos, *words, ckpt_path=None, **options):
    recipe, data = build(photos, *words)
    Trainer(**QUIET | options).fit(recipe, datamodule=data, ckpt_path=ckpt_path)
    return recipe


def results(recipe):
    return {name: network.state_dict() for name, network in recipe.results().items()}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    "words",
    [
        ("recipe=cycle", "accumulate=2", "ema_decay=0.5"),
        ("recipe=texture", "critic.width=8"),
        ("recipe=cyclegan", "critic.width=8", "scale=1", "patch_size=32"),
        ("recipe=supervised", "degradation=classic", "+losses.generator.dssim.share=0.3"),
        (OWN[0], OWN[1].format("HalvesTheRate")),
        (OWN[0], OWN[1].format("WithoutSuper")),
    ],
    ids=" ".join,
)
def test_a_stock_trainer_reaches_the_commands_weights_and_scores(tmp_path, photos, words):
    words = (*words, *needed_folders(words, photos))
    run, recipe = train(tmp_path, photos, *COMMON, *words), fit(photos, *words)
    assert_identical(results(recipe), weights(run))
    last = {name: value for name, value in metrics(run)[-1].items() if name != "step"}
    assert {name: float(recipe.trainer.callback_metrics[name]) for name in last} == pytest.approx(last)


def test_with_every_default_it_logs_checkpoints_and_stops_on_our_scores(tmp_path, photos):
    run = train(tmp_path / "run", photos, *COMMON, "validate_every=2")
    recipe, data = build(photos, "validate_every=2")
    assert isinstance(recipe, LightningModule) and isinstance(data, LightningDataModule)
    best = ModelCheckpoint(tmp_path / "best", monitor="val/ssim", mode="max")
    stop = EarlyStopping("val/ssim", mode="max", min_delta=1, patience=1)
    logger = WandbLogger(save_dir=tmp_path, mode="offline")
    trainer = Trainer(callbacks=[best, stop], logger=logger)
    try:
        trainer.fit(recipe, datamodule=data)
    finally:
        logger.experiment.finish()
    expected = {row["step"]: row["val/ssim"] for row in metrics(run) if row["step"] in (2, 4)}
    logged = [row for row in wandb_history(tmp_path) if "val/ssim" in row]
    assert {row["trainer/global_step"]: row["val/ssim"] for row in logged} == expected
    assert trainer.global_step == 4
    assert float(best.best_model_score) == pytest.approx(max(expected.values()))
    assert json.loads(succeed("evaluate", best.best_model_path, photos, "--json").out)["psnr"] > 20


@pytest.mark.parametrize("saved_at", ["a step", "a validation", "the end"])
def test_it_resumes_exactly_wherever_the_checkpoint_was_saved(tmp_path, photos, saved_at):
    every = {"every_n_train_steps": 3} if saved_at == "a step" else {}
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **every)
    whole = fit(photos, "log_every=6", callbacks=[saver], enable_checkpointing=True)
    path = tmp_path / ("step=3.ckpt" if every else "step=4.ckpt")
    if saved_at == "the end":
        fit(photos, "log_every=6", max_steps=3).trainer.save_checkpoint(path)
    seen = []
    spy = LambdaCallback(
        on_train_batch_start=lambda _, __, batch, number: seen.append(number),
        on_validation_end=lambda trainer, _: seen.append(f"validated {trainer.global_step}"),
    )
    resumed = fit(photos, "log_every=6", ckpt_path=path, callbacks=[spy])
    assert_identical(results(resumed), results(whole))
    assert seen == [3, "validated 4"] * (saved_at != "a validation") + [4, 5, "validated 6"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_the_commands_under_either_strategy(tmp_path, photos, precision):
    words = "recipe=supervised", "steps=3", f"precision={precision}"
    run = train(tmp_path, photos, *COMMON, *words)
    plugin = MixedPrecision(
        *{"bf16": ("bf16-mixed", "cpu"), "fp16": ("16-mixed", "cpu", GradScaler("cpu"))}[precision]
    )
    assert_identical(results(fit(photos, *words, plugins=[plugin])), weights(run))
    assert_identical(results(fit(photos, *words, strategy=cycletrain.RecipeStrategy())), weights(run))


def test_our_strategy_compiles_the_step(photos, traced_only):
    strategy = cycletrain.RecipeStrategy()
    fast = fit(photos, "recipe=supervised", "compile=true", strategy=strategy)
    assert strategy.runner.compiled
    torch.testing.assert_close(results(fast), results(fit(photos, "recipe=supervised")), rtol=0, atol=1e-4)


def test_validate_returns_the_scores_and_the_loaders_work_alone(tmp_path, photos):
    recipe, data = build(photos)
    assert [batch.hr.shape for batch in data.train_dataloader()] == [(4, 3, 48, 48)] * 6
    assert [len(batch.hr) for batch in data.val_dataloader()] == [1]
    trainer = Trainer(**QUIET)
    trainer.fit(recipe, datamodule=data)
    (scores,) = trainer.validate(recipe, datamodule=data, verbose=False)
    assert scores["val/psnr"] == pytest.approx(summary(train(tmp_path, photos, *COMMON))["psnr"])


def test_it_trains_on_a_loader_of_the_users_own(photos):
    recipe, data = build(photos)
    Trainer(**QUIET, limit_val_batches=0).fit(recipe, iter(list(data.train_dataloader())))
    assert_identical(results(recipe), results(fit(photos)))


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        ((), {"strategy": "ddp"}, "cycletrain train devices=N"),
        ((), {"strategy": "ddp_spawn"}, "cycletrain train devices=N"),
        ((), {"precision": "bf16-true"}, "RecipeStrategy"),
        ((), {"precision": "bf16-mixed"}, "The recipe has precision=fp32"),
        (("compile=true",), {}, "compile=true needs strategy=cycletrain.RecipeStrategy"),
        ((), {"max_steps": 7}, "Build the recipe with steps=7"),
        ((), {"max_epochs": 2}, "one epoch of all the steps"),
        ((), {"overfit_batches": 1}, "data.overfit=true"),
        (("patience=2",), {}, "EarlyStopping"),
        (("devices=2",), {}, "cycletrain train devices=N"),
        (("resume=somewhere",), {}, "ckpt_path"),
    ],
)
def test_what_cannot_serve_is_refused(photos, words, options, message):
    with pytest.raises(ValueError, match=message):
        fit(photos, *words, **options)


def test_our_strategy_refuses_other_data_and_another_precision(photos):
    recipe, data = build(photos)
    for strategy, options, loader, message in (
        ("auto", {}, list(data.train_dataloader()), "draws the batches itself"),
        ("auto", {"precision": "bf16-mixed"}, data, "Give the precision to RecipeStrategy"),
        ("bf16", {}, data, "the recipe has fp32"),
    ):
        with pytest.raises(ValueError, match=message):
            Trainer(**QUIET, **options, strategy=cycletrain.RecipeStrategy(strategy)).fit(recipe, loader)
    with pytest.raises(ValueError, match="is a copy"):
        Trainer(**QUIET).fit(copy.deepcopy(recipe), data)
