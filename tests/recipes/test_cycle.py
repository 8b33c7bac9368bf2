"""What the default recipe does with a user's own LR. test_recipes.py checks its gradients."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter1d

from cycletrain.data.augment import randomly_turned
from cycletrain.data.draws import Draws
from cycletrain.networks import LinearDegenerator
from tests.recipes.test_recipes import ADAM, batches_of, fit, make_recipe, recipe_of
from tests.support import (
    NARROW,
    photo,
    photo_tensor,
    refusal,
    save_image,
    saved_config,
    summary,
    tiny,
    train,
    weights,
)


@given(st.integers(0, 999), st.integers(1, 6), st.integers(1, 6))
def test_turning_keeps_a_pair_a_pair(seed, height, width):
    lr, draws = torch.rand(8, 3, height, width), Draws(seed, 0, torch.arange(8))

    def enlarged(images):
        return images.repeat_interleave(2, 2).repeat_interleave(2, 3)

    assert randomly_turned(enlarged(lr), draws).equal(enlarged(randomly_turned(lr, draws)))
    assert randomly_turned(lr, draws).shape == lr.shape


def test_all_eight_turns_are_drawn():
    patches = torch.arange(4.0).view(1, 1, 2, 2).expand(200, -1, -1, -1)
    assert len(randomly_turned(patches, Draws(0, 0, torch.arange(200))).unique(dim=0)) == 8


def test_a_turned_pair_keeps_a_lopsided_blur_as_it_is():
    recipe, camera = make_recipe("cycle", ADAM), LinearDegenerator(1, 2)
    camera.weight.data = camera.weight.data.roll(2, 1)
    recipe.degenerator = camera
    hr = photo_tensor().flatten(0, 1)[:4, None]
    lr = camera(hr).detach()
    turned_lr, turned_hr = recipe._turned_pair(lr, hr, lr)
    torch.testing.assert_close(turned_lr, camera(turned_hr))
    assert (turned_lr - randomly_turned(lr, recipe.draws(lr))).abs().max() > 0.1


@pytest.mark.parametrize(
    ("name", "words", "forwards"),
    [("cycle", [], (2, 3)), ("cycle", ["data.flip=false"], (1, 2)), ("round_trip", [], (1, 2))],
)
def test_a_forward_that_no_term_needs_is_skipped(name, words, forwards):
    recipe, called = make_recipe(name, ADAM, *words), []
    for network in (recipe.generator, recipe.degenerator):
        network.register_forward_hook(lambda module, *_: called.append(module))
    fit(recipe, batches_of(name)[:1])
    assert (called.count(recipe.generator), called.count(recipe.degenerator)) == forwards


@pytest.mark.parametrize(
    ("name", "pair"), [("cycle", "paired"), ("round_trip", "reconstruction"), ("dual", "reconstruction")]
)
def test_an_added_term_is_of_the_generators_main_pair(name, pair):
    recipe = recipe_of([f"recipe={name}", "+losses.generator.mse.loss._target_=torch.nn.MSELoss"])
    assert recipe.network_setups["generator"].terms[-1].of == pair


@pytest.mark.parametrize(("words", "channels"), [([], 3), (["recipe=round_trip"], 1)])
def test_the_default_model_has_colour_and_round_trips_has_none(tmp_path, photos, words, channels):
    run = train(tmp_path, photos, *NARROW, "steps=1", *words)
    assert saved_config(run)["generator"]["channels"] == channels
    assert weights(run)["generator"]["body.0.weight"].shape[1] == channels


def test_a_luma_model_brings_its_colour_unless_a_file_asks_for_the_default(tmp_path, photos):
    luma = train(tmp_path / "luma", photos, *NARROW, "steps=1", "color=luma")
    assert saved_config(train(tmp_path / "tuned", photos, f"init_from={luma}", "steps=1"))["color"] == "luma"
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text("# @package _global_\ncolor: rgb\n")
    words = (f"init_from={luma}", "experiment=mine", "--config-dir", tmp_path / "conf")
    assert "color is rgb, but" in refusal(*tiny(tmp_path / "run", photos, *words))


@pytest.mark.slow
def test_the_default_beats_bicubic_on_noisy_lr_where_round_trip_loses(tmp_path):
    rng = np.random.default_rng(0)
    for name, prefix in (("astronaut", ""), ("chelsea", ""), ("coffee", "val_")):
        hr = photo(name)[:240, 100:340]
        lr = uniform_filter1d(hr.astype(float), 3, axis=1).reshape(120, 2, 120, 2, 3).mean((1, 3))
        save_image(tmp_path / f"{prefix}hr/{name}.png", hr)
        lr = (lr + rng.normal(0, 20, (120, 120, 1))).round().clip(0, 255).astype(np.uint8)
        save_image(tmp_path / f"{prefix}lr/{name}.png", lr)
    words = ["scale=2", "steps=200", "generator.width=16", "generator.depth=1", "validate_every=200"]
    words += [f"data.{key}={tmp_path / key}" for key in ("lr", "val_hr", "val_lr")]
    default = summary(train(tmp_path / "default", tmp_path / "hr", *words))
    round_trip = summary(train(tmp_path / "round_trip", tmp_path / "hr", *words, "recipe=round_trip"))
    assert default["psnr"] - 1 > default["bicubic_psnr"] > round_trip["psnr"]
