import pytest

from tests.support import NARROW, metrics, refusal, succeed, summary
from tests.support import tiny as full_width


def tiny(folder, photos, *words):
    return full_width(folder, photos, *NARROW, "scale=2", "degenerator.width=4", *words)


def own_term(network, kind, at="null"):
    return f"+losses.{network}.own.loss={{_target_:tests.plugins.{kind},at:{at}}}"


@pytest.mark.parametrize(
    ("network", "precision"), [("generator", "fp32"), ("degenerator", "bf16"), ("generator", "fp16")]
)
def test_a_term_that_stays_nan_stops_the_run_and_is_named(tmp_path, photos, network, precision):
    message = refusal(
        *tiny(tmp_path, photos, own_term(network, "NotANumber"), f"precision={precision}", "steps=500")
    )
    assert f"stopped at step 25, with 25 steps skipped: the loss term {network}/own is not finite." in message
    assert metrics(tmp_path)[-1]["train/skipped_steps"] == 25


def test_a_finite_term_with_a_nan_gradient_is_named_too(tmp_path, photos):
    message = refusal(*tiny(tmp_path, photos, own_term("degenerator", "SteepAtZero"), "steps=500"))
    assert "the loss term degenerator/own is finite, but the gradient is not" in message


def test_a_short_run_that_never_moved_has_failed(tmp_path, photos):
    assert "generator/own is not finite" in refusal(
        *tiny(tmp_path, photos, own_term("generator", "NotANumber"))
    )


def test_one_network_that_never_moves_stops_an_alternating_recipe(tmp_path, photos):
    words = ["recipe=dual", "recipe._target_=tests.plugins.Alternating", own_term("generator", "NotANumber")]
    assert "with 25 steps skipped" in refusal(*tiny(tmp_path, photos, *words, "steps=500"))


def test_a_loss_scale_that_bleeds_away_stops_the_run(tmp_path, photos):
    every_third = str(list(range(3, 120, 3))).replace(" ", "")
    words = [own_term("generator", "NotANumber", every_third), "precision=fp16", "generator.width=4"]
    assert "stopped at step 100, with 33 steps" in refusal(*tiny(tmp_path, photos, *words, "steps=500"))


def test_a_diverged_network_is_told_from_a_bad_term(tmp_path, photos):
    words = ["recipe=supervised", "optim.generator.learning_rate=1e12", "steps=500"]
    assert "Lower the learning rate" in refusal(*tiny(tmp_path, photos, *words))


def test_a_few_bad_batches_are_skipped_with_one_warning(tmp_path, photos):
    outcome = succeed(*tiny(tmp_path, photos, own_term("generator", "NotANumber", "[3,4,27]"), "steps=30"))
    assert outcome.err.count("warning: The loss term generator/own was not finite") == 1
    assert summary(tmp_path)["skipped_steps"] == 3
    assert all(row["train/generator/own"] > 0 for row in metrics(tmp_path))


def test_a_term_of_weight_zero_is_not_computed(tmp_path, photos):
    succeed(*tiny(tmp_path, photos, own_term("generator", "NotANumber"), "+losses.generator.own.weight=0"))
    assert summary(tmp_path)["skipped_steps"] == 0
