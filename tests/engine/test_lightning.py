import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.amp import GradScaler

from cycletrain import Updater, lightning_updater
from tests.engine.toys import assert_same, losses, make_batch, make_networks, make_optimizers, simultaneous

pytestmark = pytest.mark.filterwarnings("ignore")


def one_batch(updater, networks, step, pattern):
    batch = make_batch(step)
    if pattern == "simultaneous":
        both = losses(networks, batch)
        simultaneous(updater, both | {"generator": both["generator"] * (torch.inf if step == 2 else 1)})
        return
    owners = ["degenerator", "generator"] + ["degenerator"] * (pattern == "lazy" and step % 3 == 0)
    for owner in owners:
        updater.backward(losses(networks, batch)[owner], owner)
        updater.step()


class Theirs(LightningModule):
    def __init__(self, pattern="simultaneous"):
        super().__init__()
        self.automatic_optimization = False
        self.networks, self.pattern = make_networks(), pattern

    def configure_optimizers(self):
        optimizers = make_optimizers(self.networks)
        self.updater = lightning_updater(self, optimizers, max_norm=0.5)
        return list(optimizers.values())

    def training_step(self, _):
        one_batch(self.updater, self.networks, self.global_step, self.pattern)


def make_scaler(precision):
    return GradScaler("cpu", init_scale=64.0, growth_interval=3) if precision == "fp16" else None


def fit(module, steps, precision="fp32", checkpoint=None, **options):
    kinds = {"fp16": "16-mixed", "bf16": "bf16-mixed"}
    trainer = Trainer(
        accelerator="cpu",
        max_steps=steps,
        plugins=MixedPrecision(kinds[precision], "cpu", make_scaler(precision))
        if precision in kinds
        else None,
        logger=False,
        enable_checkpointing="callbacks" in options,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(module, range(100), ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize("pattern", ["simultaneous", "alternating", "lazy"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_steps_are_batches_and_match_a_plain_loop_through_a_resume(tmp_path, pattern, precision):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    assert fit(Theirs(pattern), 8, precision, callbacks=[saver]).global_step == 8
    assert {path.name for path in tmp_path.iterdir()} == {"step=4.ckpt", "step=8.ckpt"}
    resumed = Theirs(pattern)
    assert fit(resumed, 12, precision, tmp_path / "step=4.ckpt").global_step == 12

    networks = make_networks()
    updater = Updater(make_optimizers(networks), scaler=make_scaler(precision), max_norm=0.5)
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision)
    for step in range(12):
        with torch.autocast("cpu", dtype, enabled=dtype is not None, cache_enabled=False):
            one_batch(updater, networks, step, pattern)
    assert_same(resumed.networks, networks, atol=0)


class Wrapped(Theirs):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def on_train_start(self):
        self.updater = self.make(self, dict(zip(self.networks, self.optimizers(), strict=True)))


def test_wrapped_optimisers_are_unwrapped_and_batches_counted_once():
    wrapped, raw = Wrapped(lambda *given: lightning_updater(*given, max_norm=0.5)), Theirs()
    assert fit(wrapped, 5, "fp16").global_step == fit(raw, 5, "fp16").global_step
    assert_same(wrapped.networks, raw.networks, atol=0)


def test_a_bare_updater_refuses_wrapped_optimisers():
    with pytest.raises(ValueError, match="lightning_updater"):
        fit(Wrapped(lambda _, optimizers: Updater(optimizers)), 1)


def test_it_needs_manual_optimisation_and_a_trainer():
    module = Theirs()
    with pytest.raises(ValueError, match="no trainer yet"):
        module.configure_optimizers()
    module.automatic_optimization = True
    with pytest.raises(ValueError, match="automatic_optimization = False"):
        fit(module, 1)
