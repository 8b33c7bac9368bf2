"""What a user writes in a recipe takes effect, or is refused by name before the first update."""

import pytest
import torch
from lightning.pytorch import LightningModule

from cycletrain.recipes import Supervised
from tests.gpu.support import LEAN, OVERFLOWS, small
from tests.recipes import own
from tests.support import (
    assert_same_training,
    assert_same_updates,
    assert_same_weights,
    cycletrain,
    initial_weights,
    metrics,
    refusal,
    succeed,
    summary,
    tiny,
    train,
    wandb_history,
    weights,
    without_the_verdict,
)

TEACHER = "+networks.teacher={_target_:cycletrain.networks.Compact,channels:1,scale:2,width:8,depth:1}"
DISTIL = (
    *LEAN,
    TEACHER,
    "recipe._target_=tests.recipes.own.Distil",
    "+losses.teacher.pixel.loss._target_=torch.nn.L1Loss",
    "+losses.generator.imitation={of:imitation,loss:{_target_:torch.nn.MSELoss}}",
)


def recipe(name):
    return f"recipe._target_=tests.recipes.own.{name}"


@pytest.fixture(autouse=True)
def unseen():
    own.SEEN.clear()


def test_a_network_of_one_channel_in_a_colour_run_is_named(tmp_path, photos):
    said = refusal(*tiny(tmp_path, photos, *DISTIL, "color=rgb"))
    assert "networks.teacher.channels is 1, but color=rgb gives 3" in said


def test_a_network_of_any_name_has_all_that_ours_have(tmp_path, photos):
    words = (*DISTIL, "steps=6", "checkpoint_every=3", "+optim.teacher.ema_decay=0.5", "wandb.mode=offline")
    run = train(tmp_path / "run", photos, *words, "log_every=2")
    assert set(weights(run)) == set(weights(run / "best")) == {"generator", "teacher"}
    last, state = metrics(run)[-1], torch.load(run / "last.ckpt")["state_dict"]
    assert last["train/teacher/learning_rate"] == pytest.approx(1e-3 / 6)
    assert last["train/gap"] == wandb_history(run)[-1]["train/gap"] > 0
    assert "gradients/generator/norm/imitation" in metrics(run)[0]
    saved = weights(run)["teacher"]["body.0.weight"]
    assert torch.equal(saved, state["_averages.teacher.network.body.0.weight"])
    assert not torch.equal(saved, state["teacher.body.0.weight"])
    succeed("train", f"resume={run}", "trust=true", f"run_dir={tmp_path / 'copy'}", "wandb.mode=disabled")
    (tmp_path / "copy/last.ckpt").write_bytes((run / "previous.ckpt").read_bytes())
    succeed("train", f"resume={tmp_path / 'copy'}", "trust=true")
    assert_same_weights(tmp_path / "copy", run)


def test_a_logged_value_survives_compiling_and_capturing(tmp_path, photos, gpu, traced_only):
    words = (*DISTIL, "steps=8", "log_every=2", "precision=fp32")
    fast = train(tmp_path / "fast", photos, *words, "compile=true")
    assert summary(fast)["compiled"] == summary(fast)["captured"] == True  # noqa: E712
    assert_same_training(fast, train(tmp_path / "plain", photos, *words, "fast=false"))


@pytest.mark.parametrize(
    "words", [(*DISTIL, "freeze=[teacher]"), (*LEAN, TEACHER, recipe("FromAFrozenTeacher"))]
)
def test_a_frozen_network_keeps_the_weights_that_it_was_given(tmp_path, photos, words):
    trained = train(tmp_path / "trained", photos, *LEAN)
    run = train(tmp_path / "run", photos, *words, f"+weights.teacher={trained}")
    torch.testing.assert_close(weights(run)["teacher"], weights(trained)["generator"], rtol=0, atol=0)
    assert not torch.equal(*(each(run)["generator"]["body.0.weight"] for each in (weights, initial_weights)))


@pytest.mark.parametrize(
    ("name", "frozen"), [("cycle", "degenerator"), ("adversarial", "critic"), ("dual", "generator")]
)
def test_freeze_holds_a_network_of_ours_still(tmp_path, photos, name, frozen):
    run = train(tmp_path, photos, *small(name, photos), f"freeze=[{frozen}]")
    for network, start in initial_weights(run).items():
        assert all(torch.equal(weights(run)[network][key], start[key]) for key in start) == (
            network == frozen
        )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_pasted_lightning_loop_trains_as_one_with_the_updater(tmp_path, photos, precision):
    words = (
        *small("dual", photos),
        "steps=8",
        "log_every=4",
        "max_norm=0.1",
        f"precision={precision}",
        "+losses.generator.own.weight=1e-9",
    )
    words += (OVERFLOWS.replace("[6,9]", "[6]"),)
    pasted, ours = (train(tmp_path / name, photos, *words, recipe(name)) for name in ("Pasted", "InTurns"))
    assert_same_updates(pasted, ours, 1e-3)
    assert [row["train/number"] for row in metrics(pasted)] == [0, 2, 5.5]
    for key in ("steps", "skipped_steps", "loss_scale"):
        assert summary(pasted)[key] == summary(ours)[key]
    assert summary(pasted)["loss_scale"] == (32768 if precision == "fp16" else 1)


def test_hooks_need_not_call_super(tmp_path, photos):
    words = (*LEAN, "steps=6", "checkpoint_every=4")
    run = train(tmp_path / "run", photos, *words, recipe("WithoutSuper"))
    assert list(own.SEEN) == [((4, 1, 24, 24), step) for step in range(6)]
    (run / "previous.ckpt").replace(run / "last.ckpt")
    succeed("train", f"resume={run}", "trust=true")
    assert_same_weights(run, train(tmp_path / "ours", photos, *words))
    assert metrics(run)[-1] == pytest.approx(metrics(tmp_path / "ours")[-1], rel=0.01)


def test_the_logged_rate_is_the_one_that_was_used(tmp_path, photos):
    run = train(tmp_path, photos, *LEAN, recipe("HalvesTheRate"), "log_every=1")
    assert [row["train/generator/learning_rate"] for row in metrics(run)] == [0.01, 0.005, 0.0025, 0.00125]


def test_what_a_hook_does_after_a_step_is_saved(tmp_path, photos):
    run = train(tmp_path, photos, *LEAN, recipe("ClampsAfterEachStep"))
    assert max(each.abs().max() for each in weights(run)["generator"].values()) == pytest.approx(0.1)


def test_validation_step_logs_beside_our_scores(tmp_path, photos):
    run = train(tmp_path, photos, *LEAN, recipe("Validates"))
    assert 0 < summary(run)["l1"] == metrics(run)[-1]["val/l1"] < 0.1


def test_a_loss_of_one_input_gets_the_prediction(tmp_path, photos):
    run = train(
        tmp_path, photos, *LEAN, "+losses.generator.tv.loss._target_=tests.recipes.own.total_variation"
    )
    assert metrics(run)[0]["gradients/generator/norm/tv"] > 0


def test_torchs_own_losses_need_no_trust(tmp_path, photos):
    run = train(tmp_path, photos, *LEAN, "+losses.generator.mse.loss._target_=torch.nn.MSELoss")
    succeed("train", f"resume={run}", "steps=5")
    assert summary(run)["steps"] == 5


def test_a_term_whose_pair_never_comes_is_named(tmp_path, photos):
    words = (*LEAN, TEACHER, recipe("Distil"), "+losses.teacher.pixel.loss._target_=torch.nn.L1Loss")
    own.Distil.comparisons["teacher"] += ("spare",)
    try:
        said = succeed(
            *tiny(tmp_path, photos, *words, "+losses.teacher.lost={of:spare,loss:{_target_:torch.nn.L1Loss}}")
        ).err
    finally:
        own.Distil.comparisons["teacher"] = ("reconstruction",)
    assert "has not computed these terms under `losses`: teacher/lost." in said


@pytest.mark.parametrize(
    ("name", "word", "warning"),
    [
        ("ForgetsABackward", "seed=0", "no gradient has moved these networks: degenerator."),
        ("StepsWithoutAGradient", "max_norm=null", "no gradient has moved these networks: degenerator."),
        ("InTurns", "accumulate=2", "accumulate=2 has no effect"),
        ("Pasted", "seed=0", None),
        ("InTurns", "freeze=[degenerator]", "warning"),  # Only that it is untrained.
        ("InTurns", "seed=0", None),
        ("AddsAModuleInAStep", "seed=0", "self.head of AddsAModuleInAStep has weights that nothing trains"),
        ("LogsAtTheEpochsEnd", "seed=0", "are not kept: epochs."),
    ],
)
def test_what_shows_only_in_training_is_said_once(tmp_path, photos, name, word, warning):
    base = LEAN if issubclass(getattr(own, name), Supervised) else small("dual", photos)
    said = succeed(*tiny(tmp_path, photos, *base, recipe(name), word, "validate_every=2")).err
    said = without_the_verdict(said)
    assert said.count(warning) == 1 if warning else "warning" not in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([recipe("Misspells")], "the pair 'cylce', which is not in the generator's comparisons"),
        ([recipe("HasAnExtraModule")], "self.head of HasAnExtraModule has weights that nothing trains"),
        ([recipe("KeepsAModuleInAList")], "self.heads of KeepsAModuleInAList has weights"),
        ([recipe("AddsAModuleAtTheStart")], "self.head of AddsAModuleAtTheStart has weights"),
        ([recipe("DrawsToItsLogger")], "self.logger.experiment needs a Lightning logger"),
        ([recipe("LogsAMaximum")], "reduce_fx='max', which is not supported"),
        ([recipe("IsFromLightning1")], "Lightning 2 has removed it"),
        ([recipe("Validates"), "monitor=l1", "monitor_mode=min"], "write monitor=val/l1."),
        ([*DISTIL[len(LEAN) :], "optim.teacher.learning_rate=1"], "write +optim.teacher.learning_rate="),
        ([*DISTIL[len(LEAN) :], "+optim.teacher.lr=1"], "nearest valid key is optim.teacher.learning_rate."),
        ([TEACHER, recipe("Distil")], "write 'teacher': () in the recipe's comparisons"),
        ([recipe("BuildsItsOwnGenerator")], "would replace self.generator"),
        ([recipe("ReturnsItsLoss")], "returned a loss and moved no network"),
        ([recipe("HasItsOwnOptimizers")], "has its own configure_optimizers"),
        ([recipe("UsesTheDegenerator")], "add freeze=[degenerator]"),
        ([recipe("Distil")], "Add +networks.teacher._target_="),
        ([TEACHER, "+optim.teacher.learning_rate=1"], "not in the recipe's comparisons, so it is frozen"),
        ([TEACHER, "+optim.taecher.learning_rate=1"], "The nearest valid key is optim.teacher."),
        ([TEACHER.replace("teacher", "log")], "would replace self.log"),
        ([TEACHER.replace("teacher", "critic")], "has a key of its own"),
        (["freeze=[generater]"], "The nearest is generator."),
        (["freeze=[generator]"], "nothing would learn"),
        (["+weights.teacher=somewhere"], "is for no network of this run"),
        (["scale=1"], "the input would be the target itself"),
    ],
)
def test_what_cannot_take_effect_is_refused(tmp_path, photos, words, message):
    assert message in refusal(*tiny(tmp_path / "run", photos, *LEAN, *words))
    assert not (tmp_path / "run").exists()


HOOKS = [
    name
    for name in dir(LightningModule)
    if name.startswith(("on_", "configure_", "optimizer_", "transfer_", "lr_scheduler_"))
    or name.endswith(("_step", "_dataloader"))
    or name in ("setup", "teardown", "prepare_data", "backward")
    if callable(getattr(LightningModule, name)) and name not in ("training_step", "configure_sharded_model")
]


@pytest.mark.filterwarnings("ignore")
def test_every_hook_of_a_lightning_module_is_called_or_refused(tmp_path, photos, monkeypatch):
    def overriding(names):
        def hook(name):
            def noted(self, *arguments, **options):
                own.SEEN[name] += 1
                return getattr(Supervised, name)(self, *arguments, **options)

            return noted

        monkeypatch.setattr(
            own, "Hooked", type("Hooked", (Supervised,), {name: hook(name) for name in names}), raising=False
        )
        return tiny(tmp_path / "run", photos, *LEAN, recipe("Hooked"))

    refused = cycletrain(*overriding(HOOKS)).err
    others = [name for name in HOOKS if f" a {name}," not in refused]
    assert 20 < len(others) < len(HOOKS)
    succeed(*overriding(others))
    succeed("train", f"resume={tmp_path / 'run'}", "trust=true", "steps=5")
    assert set(own.SEEN) == set(others)
