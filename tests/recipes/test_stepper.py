"""The fast path gives the plain path's weights, or steps aside and says why."""

import pytest
import torch

from cycletrain.data.patches import PatchSampler
from cycletrain.engine import tracing
from cycletrain.recipes.upgrades import _repays
from cycletrain.runs import job as training
from cycletrain.runs.hardware import Hardware
from tests.recipes.replay import record
from tests.support import (
    assert_same_weights,
    metrics,
    needed_folders,
    refusal,
    succeed,
    summary,
    tiny,
    train,
    weights,
)

GPU = torch.cuda.is_available()
SMALL = ("generator.width=8", "generator.depth=1", "degenerator.width=8", "degenerator.depth=1", "scale=2")
COMMON = (*SMALL, "steps=12", "log_every=4", "precision=fp32")
OVERFLOWS = "+losses.generator.own.loss={_target_:tests.plugins.OverflowOnDevice,at:[6,9]}"
CONSTANT = [f"optim.{role}.schedule.shape=constant" for role in ("generator", "degenerator")]
OWN_GENERATOR = ("generator._target_=tests.plugins.Tiny", "~generator.width", "~generator.depth")
MUON = "optim.generator.optimizer._target_=cycletrain.engine.muon.Muon"


@pytest.fixture(autouse=True, params=[pytest.param("cuda", marks=pytest.mark.gpu) if GPU else "cpu"])
def capture(monkeypatch):
    """Real CUDA graphs on a GPU, and their stand-in elsewhere."""

    def hardware(*args, **kwargs):
        made = Hardware(*args, **kwargs)
        made.capture = made.capture or record
        return made

    monkeypatch.setattr(training, "Hardware", hardware)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def traced_only(monkeypatch):
    """Runs the traced graph as it is, which takes a second where the compiler takes a minute."""
    monkeypatch.setattr(tracing.TracedStep, "compile", lambda _: None)


def assert_same_training(fast, plain, tolerance=2e-3, alternating=False):
    """Adam turns rounding in a tiny gradient into a whole step, so weights are compared in the mean."""
    assert weights(fast).keys() == weights(plain).keys()
    for role, state in weights(plain).items():
        errors = torch.cat(
            [(weights(fast)[role][key] - value).flatten().float() for key, value in state.items()]
        )
        assert errors.abs().mean() < tolerance * 1e-2
    for ours, theirs in zip(metrics(fast), metrics(plain), strict=True):
        if alternating:  # A rehearsal makes no update, so it measures against the critic as it was before.
            ours |= {
                key: theirs[key]
                for key in ours
                if key.startswith(("gradients/generator", "gradients/deg", "gradients/noise"))
            }
        assert ours == pytest.approx(theirs, rel=10 * tolerance, nan_ok=True)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "words",
    [
        ("recipe=cycle", "ema_decay=0.9", "color=rgb"),
        ("recipe=supervised", MUON, "+optim.generator.optimizer.weight_decay=0.1", "generator.depth=2"),
        ("recipe=dual", "accumulate=2", "degenerator=linear", "~degenerator.width", "~degenerator.depth"),
        ("recipe=cycle", *OWN_GENERATOR),
    ],
    ids=["cycle", "muon", "accumulation", "dropout"],
)
def test_both_paths_give_the_same_weights_through_overflows(tmp_path, photos, traced_only, words, compiled):
    common = [word for word in COMMON if f"~{word.partition('=')[0]}" not in words]
    words = [*common, *(word for word in words if not word.startswith("~degenerator")), OVERFLOWS]
    plain = train(tmp_path / "plain", photos, *words, "fast=false")
    fast = train(tmp_path / "fast", photos, *words, f"compile={compiled}")
    assert [summary(plain)[key] for key in ("captured", "compiled", "skipped_steps")] == [False, False, 2]
    assert [summary(fast)[key] for key in ("captured", "compiled", "skipped_steps")] == [True, compiled, 2]
    assert_same_training(fast, plain)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_run_changes_path_at_each_resume_and_ends_the_same(tmp_path, photos, traced_only, precision):
    words = (*COMMON, *CONSTANT, OVERFLOWS, "ema_decay=0.9", f"precision={precision}", "validate_every=4")
    plain = train(tmp_path / "plain", photos, *words, "fast=false", "steps=24")
    run = train(tmp_path / "run", photos, *words, "steps=8", "compile=true")
    for steps, fast in ((16, False), (24, True)):
        succeed("train", f"resume={run}", "trust=true", f"steps={steps}", f"fast={fast}", f"compile={fast}")
        assert summary(run)["captured"] == summary(run)["compiled"] == fast
    assert summary(run)["loss_scale"] == summary(plain)["loss_scale"] <= 16384
    assert_same_training(run, plain, tolerance=0.05)


@pytest.mark.slow
def test_the_real_compiler_gives_the_same_weights_and_repeats_itself(tmp_path, photos, monkeypatch):
    if not GPU:  # The stand-in cannot see inside compiled kernels.
        monkeypatch.setattr(training, "Hardware", Hardware)
    words = (*COMMON, *CONSTANT, OVERFLOWS, "validate_every=4")
    plain = train(tmp_path / "plain", photos, *words, "fast=false")
    fast = train(tmp_path / "fast", photos, *words, "compile=true")
    assert (summary(fast)["compiled"], summary(fast)["captured"]) == (True, GPU)
    assert_same_training(fast, plain)
    resumed = train(tmp_path / "resumed", photos, *words, "compile=true", "steps=8")
    succeed("train", f"resume={resumed}", "trust=true", "steps=12")
    torch.testing.assert_close(weights(resumed), weights(fast), rtol=0, atol=5e-3 if GPU else 0)


@pytest.mark.parametrize(("overflows", "fast"), [([1, 4], True), (list(range(1, 7)), False)])
def test_an_overflow_postpones_the_check_but_not_for_ever(tmp_path, photos, traced_only, overflows, fast):
    term = OVERFLOWS.replace("[6,9]", str(overflows).replace(" ", ""))
    outcome = succeed(*tiny(tmp_path, photos, *COMMON, term, "steps=16", "compile=true"))
    assert summary(tmp_path)["compiled"] == summary(tmp_path)["captured"] == fast
    assert ("it cannot be checked" in outcome.err) != fast


def test_each_variant_has_its_own_graph(tmp_path, photos, traced_only):
    words = (*COMMON, "recipe=dual", "recipe._target_=tests.plugins.EveryOtherStep")
    said = succeed(*tiny(tmp_path / "fast", photos, *words, "compile=true")).err
    assert said.count("The step is compiled") == said.count("The step is a CUDA graph") == 2
    assert_same_training(tmp_path / "fast", train(tmp_path / "plain", photos, *words, "fast=false"))


@pytest.mark.parametrize(
    "words",
    [
        ("recipe=few_pairs", "color=rgb"),
        ("recipe=adversarial", "critic.width=4", "losses.critic.r1={every:2,weight:50}"),
        ("recipe=adversarial", "critic.width=4", "critic=unet", "gan=wgan_gp", "accumulate=2"),
        ("recipe=unpaired", "critic.width=4", "gan=least_squares"),
        ("recipe=supervised", "degradation=classic"),
    ],
    ids=["few_pairs", "r1", "wgan_gp", "unpaired", "degradation"],
)
def test_the_other_recipes_take_the_fast_path_too(tmp_path, photos, traced_only, words):
    words = (*(word for word in COMMON if not word.startswith("deg")), *words, OVERFLOWS)
    words += (*needed_folders(words, photos), "gradients_every=6")
    plain = train(tmp_path / "plain", photos, *words, "fast=false")
    said = succeed(*tiny(tmp_path / "fast", photos, *words, "compile=true")).err
    assert "because" not in said.replace("skipped, because", "")
    assert summary(tmp_path / "fast")["compiled"]
    assert summary(tmp_path / "fast")["captured"]
    assert_same_training(tmp_path / "fast", plain, alternating="critic.width=4" in words)


@pytest.mark.slow
def test_the_real_compiler_gets_a_double_backward_right(tmp_path, photos, monkeypatch):
    """With SGD, because Adam would hide a gradient that is wrong by a factor."""
    if not GPU:
        monkeypatch.setattr(training, "Hardware", Hardware)
    words = [word for word in COMMON if not word.startswith("deg")]
    words += [
        "recipe=adversarial",
        "gan=wgan_gp",
        "critic.width=4",
        "critic.depth=1",
        "optim.critic.learning_rate=0.01",
    ]
    words += ["optim.critic.optimizer._target_=torch.optim.SGD", "~optim.critic.optimizer.betas"]
    fast = train(tmp_path / "fast", photos, *words, "compile=true")
    assert summary(fast)["compiled"]
    assert_same_training(
        fast, train(tmp_path / "plain", photos, *words, "fast=false"), 2e-4, alternating=True
    )


def test_compiling_does_not_hide_a_backward_through_old_weights(tmp_path, photos, traced_only):
    with pytest.raises(RuntimeError, match="has changed since its forward pass"):
        train(tmp_path, photos, "recipe=dual", "recipe._target_=tests.plugins.StaleForward", "compile=true")


@pytest.mark.parametrize("path", ["fast=false", "compile=false", "compile=true"])
@pytest.mark.parametrize(
    "words",
    [OWN_GENERATOR, ("recipe=adversarial", "critic.width=4", "losses.critic.r1.every=1")],
    ids=["dropout", "gan"],
)
def test_measuring_gradients_changes_nothing(tmp_path, photos, traced_only, path, words):
    words = ("steps=9", "log_every=3", "scale=2", *words, path)
    measured, other = (
        train(tmp_path / every, photos, *words, f"gradients_every={every}") for every in ("3", "null")
    )
    assert_same_weights(measured, other)
    for ours, theirs in zip(metrics(measured), metrics(other), strict=True):
        assert ours.keys() > theirs.keys()
        assert GPU or ours.items() > theirs.items()


def test_images_on_the_host_still_feed_a_graph(tmp_path, photos, traced_only, monkeypatch):
    plain = train(tmp_path / "plain", photos, *COMMON, "fast=false")
    monkeypatch.setattr("cycletrain.data.patches._fits", lambda *_: False)
    fast = train(tmp_path / "fast", photos, *COMMON, "compile=true")
    assert summary(fast)["captured"]
    assert_same_training(fast, plain)


def own_term(name):
    return f"+losses.generator.own.loss._target_=tests.plugins.{name}"


@pytest.mark.parametrize(
    ("words", "not_compiled", "not_captured"),
    [
        ([own_term("ReadsBack")], "between the device and Python", "between the device and Python"),
        ([own_term("CountsInPython")], "changes _terms.generator.4.loss.calls in Python", "calls in Python"),
        (["optim.generator.optimizer._target_=torch.optim.RMSprop"], None, "(RMSprop) is not fused"),
        (
            ["recipe=dual", "recipe._target_=tests.plugins.Alternating"],
            "declares no `variant`",
            "declares no",
        ),
        (["recipe._target_=tests.plugins.CycleWithAnotherStep"], "declares no `variant`", "declares no"),
        (["recipe=dual", "recipe._target_=tests.plugins.DeclaredAlternating"], None, None),
    ],
)
def test_what_cannot_be_frozen_falls_back_and_says_why(
    tmp_path, photos, traced_only, words, not_compiled, not_captured
):
    said = succeed(*tiny(tmp_path / "fast", photos, *COMMON, *words, "compile=true")).err
    for key, what, reason in (
        ("compiled", "compiled", not_compiled),
        ("captured", "a CUDA graph", not_captured),
    ):
        assert summary(tmp_path / "fast")[key] == (reason is None)
        assert (
            reason is None or reason in said.partition(f"The step is not {what}, because")[2].splitlines()[0]
        )
    plain = train(tmp_path / "plain", photos, *COMMON, *words, "fast=false")
    assert_same_training(tmp_path / "fast", plain, alternating="Alternating" in words[-1])


def test_pythons_random_numbers_are_not_frozen(tmp_path, photos, traced_only):
    said = succeed(*tiny(tmp_path, photos, *COMMON, own_term("randomly_weighted"), "compile=true")).err
    assert said.count("draws from Python's or NumPy's random numbers") == 2


def test_a_compiler_that_gets_a_gradient_wrong_is_caught(tmp_path, photos, monkeypatch):
    def wrong(graph, **_):
        return lambda *state: [1.1 * grad for grad in graph(*state)]

    monkeypatch.setattr(torch, "compile", wrong)
    said = succeed(*tiny(tmp_path / "fast", photos, *COMMON, "compile=true")).err
    assert "not compiled, because it differs from the plain step" in said
    assert_same_training(tmp_path / "fast", train(tmp_path / "plain", photos, *COMMON, "fast=false"))


def test_a_machine_without_a_compiler_still_trains(tmp_path, photos, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_: open("/no/such/c++"))  # noqa: PTH123, SIM115
    assert (
        "not compiled, because of FileNotFoundError" in succeed(*tiny(tmp_path, photos, "compile=true")).err
    )
    assert summary(tmp_path)["steps"] == 4


def test_a_graph_that_has_frozen_its_batch_is_caught(tmp_path, photos, monkeypatch):
    def seek_in_python(sampler, step):
        sampler._step = step

    monkeypatch.setattr(PatchSampler, "seek", seek_in_python)
    assert "not a CUDA graph, because it differs" in succeed(*tiny(tmp_path, photos, *COMMON)).err


def test_a_captured_run_that_keeps_skipping_still_names_the_term(tmp_path, photos, traced_only):
    always = str(list(range(8, 80))).replace(" ", "")
    words = (*COMMON, OVERFLOWS.replace("[6,9]", always), "steps=70", "compile=true")
    assert "the loss term generator/own is not finite" in refusal(*tiny(tmp_path, photos, *words))


def test_only_a_long_run_is_compiled(tmp_path, photos, traced_only):
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    assert [_repays(600, 50e6, steps, cpu) for steps in (3000, 30_000)] == [False, True]
    assert [_repays(600, 300e6, steps, cuda) for steps in (3000, 300_000)] == [False, True]
    assert not summary(train(tmp_path, photos, *COMMON))["compiled"]
