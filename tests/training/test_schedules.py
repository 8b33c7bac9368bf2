"""What a user's code changes during a run takes effect, on every path, or is refused."""

import shutil

import pytest
import torch

from tests.gpu.support import LEAN, own_term, warnings_in
from tests.support import (
    assert_same_training,
    assert_same_weights,
    initial_weights,
    metrics,
    refusal,
    succeed,
    summary,
    tiny,
    train,
    update_distances,
    weights,
)
from tests.training import schedules

HOME = "tests.training.schedules"
SGD = (
    "optim.generator.optimizer._target_=torch.optim.SGD",
    "optim.generator.learning_rate=0.1",
    "max_norm=null",
)
EXACT = (*LEAN, *SGD, "log_every=1", "precision=fp32")
WEIGHT = "losses.generator.identity.weight"


def recipe(name):
    return f"recipe._target_={HOME}.{name}"


def column(run, name):
    return [row[f"train/{name}"] for row in metrics(run)]


def go_back(run, copy):
    shutil.copytree(run, copy)
    (copy / "previous.ckpt").replace(copy / "last.ckpt")
    return copy


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(
    "words",
    [
        *([recipe(name)] for name in ("InHparams", "ByTheStepsNumber", "FromValidation", "InATerm")),
        [own_term("boosted", HOME), f"+callbacks.boost._target_={HOME}.Boosts"],
    ],
    ids=lambda words: words[0].rpartition(".")[2],
)
def test_a_weight_that_changes_in_python_is_never_frozen(
    tmp_path, photos, traced_only, request, words, on_gpu
):
    if on_gpu:
        request.getfixturevalue("gpu")
    words = (*EXACT, *words, "steps=12", "validate_every=5", "gradients_every=null")
    said = succeed(*tiny(tmp_path / "fast", photos, *words, "compile=true")).err
    assert summary(tmp_path / "fast")["compiled"] == ("FromValidation" not in str(words))
    assert ("keeps changing" in said) <= ("FromValidation" in str(words))
    assert_same_training(tmp_path / "fast", train(tmp_path / "plain", photos, *words, "fast=false"), 1e-4)


def test_a_scheduled_weight_stays_on_the_fast_path_and_resumes(tmp_path, photos, gpu, traced_only):
    words = (*EXACT, f"{WEIGHT}={{peak:2,delay:0.25,warmup:0.25}}", "steps=12", "checkpoint_every=7")
    said = succeed(*tiny(fast := tmp_path / "fast", photos, *words, "compile=true")).err
    assert (summary(fast)["compiled"], summary(fast)["captured"], warnings_in(said)) == (True, True, [])
    assert said.count("The step is compiled") == 1
    expected = [0, 0, 0, 0.5, 1, 1.5, *[2] * 6]
    assert column(fast, "generator/weight/identity") == expected
    terms = zip(expected, column(fast, "generator/identity"), strict=True)
    assert column(fast, "generator/loss") == pytest.approx([weight * term for weight, term in terms])
    assert [norm > 0 for norm in column(fast, "generator/grad_norm")] == [weight > 0 for weight in expected]
    succeed("train", f"resume={go_back(fast, tmp_path / 'resumed')}")
    assert_same_weights(tmp_path / "resumed", fast)


def test_a_weight_can_be_any_function_of_the_step(tmp_path, photos):
    run = train(tmp_path, photos, *EXACT, f"{WEIGHT}={{_target_:{HOME}.halves}}")
    assert column(run, "generator/weight/identity") == [1, 0.5, 0.25, 0.125]


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        ("{peak:-1}", "peak is -1"),
        ("{peek:1}", "nearest valid key is losses.generator.identity.weight.peak"),
        ("{delay:0.6,warmup:0.5}", "delay is 0.6"),
        ("{warmup:1000}", "must be a fraction of the run"),
        ("{_target_:operator.sub}", "gives -4.0 at step 0"),
    ],
)
def test_a_wrong_schedule_is_refused(tmp_path, photos, schedule, cause):
    assert cause in refusal(*tiny(tmp_path, photos, *LEAN, f"{WEIGHT}={schedule}"))


@pytest.mark.parametrize("path", ["fast=false", "compile=true"])
@pytest.mark.parametrize(
    ("name", "factors"),
    [
        ("Scheduled", [1, 1, 0.1, 0.1, 0.01, 0.01]),
        ("ScheduledInTheStep", [1, 1, 0.1, 0.1, 0.01, 0.01]),
        ("HalvedAtValidation", [1, 5 / 6, 5 / 12, 5 / 12, 5 / 24, 5 / 24]),
        ("HalvedForEachStep", [(1 - step / 6) / 2 for step in range(6)]),
    ],
)
def test_the_users_learning_rate_is_used_and_logged(tmp_path, photos, traced_only, name, factors, path):
    schedules.RATES_USED.clear()
    words = (*EXACT, recipe(name), f"optim.generator.optimizer._target_={HOME}.Spy", "validate_every=2")
    run = train(tmp_path, photos, *words, "steps=6", path)
    assert pytest.approx([0.1 * factor for factor in factors]) == schedules.RATES_USED
    assert column(run, "generator/learning_rate") == schedules.RATES_USED


def test_a_rate_set_at_validation_reaches_a_graph_and_survives_a_resume(tmp_path, photos, gpu):
    words = (*EXACT, recipe("HalvedAtValidation"), "validate_every=6", "checkpoint_every=6", "steps=12")
    fast = train(tmp_path / "fast", photos, *words)
    assert summary(fast)["captured"]
    assert_same_training(fast, train(tmp_path / "plain", photos, *words, "fast=false"), 1e-4)
    succeed("train", f"resume={go_back(fast, tmp_path / 'resumed')}", "trust=true")
    assert column(tmp_path / "resumed", "generator/learning_rate")[6:] == pytest.approx([0.1 * 7 / 24] * 6)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="one GPU cannot hold two ranks")
def test_a_rate_that_the_leader_sets_at_validation_reaches_every_rank(tmp_path, photos):
    words = (*EXACT, recipe("HalvedAtValidation"), "validate_every=1", "steps=6")
    both = train(tmp_path / "both", photos, *words, "devices=2")
    assert_same_weights(both, train(tmp_path / "alone", photos, *words), atol=1e-6)


def test_each_parameter_group_keeps_its_own_rate(tmp_path, photos):
    run = train(tmp_path, photos, *LEAN, f"optim.generator.optimizer._target_={HOME}.with_two_rates")
    before, after = initial_weights(run)["generator"], weights(run)["generator"]
    assert [name for name, value in before.items() if value.cpu().equal(after[name])] == ["body.0.weight"]


@pytest.mark.parametrize("name", ["Smoothed", "ByHand"])
def test_a_steps_own_loss_weighs_the_same_in_micro_batches(tmp_path, photos, name):
    whole, parts = (train(tmp_path / f"{n}", photos, *EXACT, recipe(name), f"accumulate={n}") for n in (1, 4))
    assert column(parts, "generator/grad_norm") == pytest.approx(column(whole, "generator/grad_norm"), 1e-3)
    assert_same_weights(parts, whole, atol=1e-6)


def test_a_backward_after_the_micro_batches_is_refused(tmp_path, photos):
    said = refusal(*tiny(tmp_path, photos, *LEAN, recipe("BackwardAfterTheLoop"), "accumulate=2"))
    assert "Call backward inside the loop" in said


@pytest.mark.parametrize("loss", ["Uncertainty", "Wrapped"])
def test_a_loss_with_weights_that_nothing_trains_is_refused(tmp_path, photos, loss):
    said = refusal(*tiny(tmp_path / "run", photos, *LEAN, own_term(loss, HOME)))
    assert "losses.generator.own.loss has weights that nothing trains" in said
    assert not (tmp_path / "run").exists()


def test_a_loss_may_hold_a_network_in_eval_mode(tmp_path, photos):
    assert min(column(train(tmp_path, photos, *LEAN, own_term("Pretrained", HOME)), "generator/own")) > 0


def test_a_module_as_a_metric_is_in_eval_mode(tmp_path, photos):
    assert summary(train(tmp_path, photos, *LEAN, f"+metrics.kept._target_={HOME}.Dropped"))["kept"] == 1


def test_a_loop_that_steps_by_hand_is_clipped_only_if_the_user_says_so(tmp_path, photos):
    def run(limit):
        return train(tmp_path / limit, photos, *EXACT, recipe("ByHand"), f"max_norm={limit}")

    default, unclipped, clipped = map(run, ("auto", "null", "0.01"))
    assert max(column(default, "generator/grad_norm")) > 0.1
    assert_same_weights(default, unclipped)
    assert update_distances(clipped, unclipped)["generator"] > 0.5
