"""Every recipe, precision and optimiser ends on the fast path where it does on the plain one."""

import gc

import pytest

from tests.gpu.support import LEAN, MUON, OVERFLOWS, small, warnings_in
from tests.pretend import pretend_gpu
from tests.support import (
    REAL_GPU,
    assert_same_training,
    assert_same_updates,
    succeed,
    summary,
    tiny,
    train,
)

OWN_GENERATOR = ("generator._target_=tests.plugins.Tiny", "~generator.width", "~generator.depth")
ADAMW = "optim.generator.optimizer._target_=torch.optim.AdamW"
SGD = ("optim.generator.optimizer._target_=torch.optim.SGD", "+optim.generator.optimizer.momentum=0.9")
CASES = {
    "cycle": ("cycle", "precision=fp16", "ema_decay=0.9", "color=rgb"),
    "muon": ("supervised", "precision=bf16", MUON, "generator.depth=2", "degradation=classic"),
    "dual": ("dual", "precision=fp32", ADAMW),
    "dropout": ("supervised", "precision=bf16", *OWN_GENERATOR, "accumulate=2"),
    "few_pairs": (
        "few_pairs",
        "precision=fp16",
        *SGD,
        "calibration={variation:0.2,jpeg:90}",
        "patch_size=24",
    ),
    "unpaired": ("unpaired", "precision=bf16", "gan=least_squares", "losses.generator.cycle.every=1"),
    "cyclegan": ("cyclegan", "precision=bf16", "recipe.match_tones=true"),
    # In bf16, rounding alone moves its terms' cosines by tenths within these steps.
    "texture": ("texture", "precision=fp32"),
    "lazy_r1": ("adversarial", "precision=bf16", "losses.critic.r1={every:3,weight:50}"),
    "wgan_gp": ("adversarial", "precision=fp32", "critic=unet", "gan=wgan_gp"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_it_trains_and_resumes_as_the_plain_path_does_in_no_more_memory(
    tmp_path, photos, gpu, traced_only, case
):
    recipe, *words = CASES[case]
    words = [
        *small(recipe, photos),
        *words,
        OVERFLOWS.replace("[6,9]", "[7,11]"),
        *["+losses.generator.own.of=cycle"] * (recipe == "cyclegan"),
        "steps=12",
        "log_every=4",
    ]
    words += ["gradients_every=6", "checkpoint_every=7", "batch_size=8"]
    plain = train(tmp_path / "plain", photos, *words, "fast=false")
    if gpu:
        gc.collect()
        gpu.memory.capacity = 1.15 * gpu.memory.peak
    run, close = tmp_path / "fast", {"share": 0.01 if "precision=fp32" in words else 0.05}
    close["alternating"] = recipe in ("adversarial", "unpaired")

    said = succeed(*tiny(run, photos, *words, "compile=true")).err
    assert not warnings_in(said)
    assert [summary(run)[key] for key in ("compiled", "captured")] == [True, True]
    assert summary(run)["skipped_steps"] == summary(plain)["skipped_steps"] >= 2
    assert_same_training(run, plain, **close)

    (run / "previous.ckpt").replace(run / "last.ckpt")
    assert "at step 7 of 12" in succeed("train", f"resume={run}", "trust=true", "compile=false").err
    assert [summary(run)[key] for key in ("compiled", "captured")] == [False, True]
    assert summary(run)["loss_scale"] == summary(plain)["loss_scale"]
    assert_same_training(run, plain, **close)


@pytest.mark.skipif(REAL_GPU, reason="it takes the device away")
@pytest.mark.parametrize(
    "optimizer", ["cycletrain.engine.muon.Muon", "torch.optim.Adam", "torch.optim.NAdam"]
)
@pytest.mark.slow
def test_a_run_moves_between_devices_and_paths_at_each_resume(tmp_path, photos, optimizer):
    words = (*LEAN, "generator.depth=2", f"optim.generator.optimizer._target_={optimizer}", "precision=fp32")
    words += ("optim.generator.schedule={shape:constant,warmup:0}",)
    run = train(tmp_path / "run", photos, *words, "steps=2")
    with pretend_gpu():
        succeed("train", f"resume={run}", "trust=true", "steps=4", "fast=false")
        succeed("train", f"resume={run}", "trust=true", "steps=9", "fast=true")
        assert summary(run)["captured"] == (optimizer != "torch.optim.NAdam")
    succeed("train", f"resume={run}", "trust=true", "steps=11")
    assert_same_updates(run, train(tmp_path / "unbroken", photos, *words, "steps=11"), 0.01)


def test_each_variant_has_its_own_graph(tmp_path, photos, gpu, traced_only):
    words = (
        *small("dual", photos),
        "recipe._target_=tests.plugins.EveryOtherStep",
        "steps=10",
        "precision=fp32",
    )
    said = succeed(*tiny(tmp_path / "fast", photos, *words, "compile=true")).err
    assert said.count("The step is compiled") == said.count("The step is a CUDA graph") == 2
    assert_same_training(tmp_path / "fast", train(tmp_path / "plain", photos, *words, "fast=false"))


def test_images_on_the_host_still_feed_a_graph(tmp_path, photos, gpu, traced_only, monkeypatch):
    plain = train(tmp_path / "plain", photos, *LEAN, "steps=8", "fast=false")
    monkeypatch.setattr("cycletrain.data.patches._fits", lambda *_: False)
    fast = train(tmp_path / "fast", photos, *LEAN, "steps=8", "compile=true")
    assert summary(fast)["captured"]
    assert_same_training(fast, plain)


def test_the_comparison_of_runs_tells_a_lost_step_from_rounding(tmp_path, photos):
    words = (*LEAN, "optim.generator.schedule={shape:constant,warmup:0}")
    runs = {steps: train(tmp_path / str(steps), photos, *words, f"steps={steps}") for steps in (4, 5)}
    assert_same_updates(train(tmp_path / "plain", photos, *words, "fast=false"), runs[4], 0.1)
    with pytest.raises(AssertionError):
        assert_same_updates(runs[4], runs[5], 0.1)
