"""Graphs use no freed memory, and take none that the plain path would leave free."""

import gc

import pytest

from tests.gpu import plugins
from tests.gpu.support import LEAN, own_term, small, warnings_in
from tests.support import assert_same_training, cycletrain, metrics, succeed, summary, tiny, train


@pytest.fixture(autouse=True)
def empty_cache():
    yield
    plugins.window.cache_clear()


def test_a_constant_in_a_loss_lives_as_long_as_its_graph(tmp_path, photos, gpu, traced_only):
    words = (*LEAN, own_term("with_a_constant"), "steps=9", "recipe._target_=tests.gpu.plugins.Collecting")
    fast = train(tmp_path / "fast", photos, *words, "compile=true")
    assert summary(fast)["captured"]
    assert_same_training(fast, train(tmp_path / "plain", photos, *words, "fast=false"))


def test_a_cache_may_drop_what_a_graph_still_reads(tmp_path, photos, gpu):
    words = (
        *LEAN,
        own_term("with_a_cached_window"),
        "steps=9",
        "recipe._target_=tests.gpu.plugins.ClearsTheCache",
    )
    fast = train(tmp_path / "fast", photos, *words)
    assert summary(fast)["captured"]
    assert_same_training(fast, train(tmp_path / "plain", photos, *words, "fast=false"))


@pytest.mark.slow
def test_lazy_terms_measuring_and_validation_fit_where_the_plain_path_does(tmp_path, photos, pretend):
    words = (*small("adversarial", photos), "batch_size=16", "steps=36", "losses.critic.r1.every=6")
    words += ("gradients_every=6", "validate_every=24", "losses.generator.dssim.weight=0", "precision=fp32")
    plain = train(tmp_path / "plain", photos, *words, "fast=false")
    gc.collect()
    # A fused optimiser keeps its counts on the device, and each takes a block of 512 bytes.
    pretend.memory.capacity = 1.03 * pretend.memory.peak
    said = succeed(*tiny(tmp_path / "fast", photos, *words)).err
    assert not warnings_in(said)
    assert "The measurement of gradients is a CUDA graph" in said
    assert pretend.replays > 20
    assert_same_training(tmp_path / "fast", plain, 0.05, alternating=True)


def test_a_capture_that_does_not_fit_falls_back(tmp_path, photos, pretend, monkeypatch):
    words = (*LEAN, "steps=8", "batch_size=16")
    plain = train(tmp_path / "plain", photos, *words, "fast=false")
    gc.collect()
    pretend.memory.capacity = 1.03 * pretend.memory.peak
    monkeypatch.setattr("tests.pretend.memory.Pool.WASTE", 2)
    (warning,) = warnings_in(succeed(*tiny(tmp_path / "fast", photos, *words)).err)
    assert "not a CUDA graph, because that needs more memory than is free. Raise accumulate" in warning
    assert_same_training(tmp_path / "fast", plain)


def test_a_variant_that_cannot_be_captured_does_not_cause_a_capture_at_every_turn(tmp_path, photos, pretend):
    words = (*LEAN, own_term("ReadsBack", "tests.plugins"), "+losses.generator.own.every=2", "steps=20")
    assert summary(train(tmp_path, photos, *words))["captured"]
    assert pretend.captures == 1


@pytest.mark.parametrize("fault", ["memory", "bug"])
def test_a_failed_job_leaves_its_memory_to_the_next(tmp_path, photos, pretend, fault):
    words = (*LEAN, "steps=5", "generator.width=32")
    train(tmp_path / "alone", photos, *words)
    gc.collect()
    pretend.memory.capacity = pretend.memory.peak
    sweep = tiny(tmp_path / "sweep", photos, "-m", *words)
    if fault == "memory":
        outcome = cycletrain(*sweep, "batch_size=64,4")
        assert (outcome.status, "failed: The GPU has run out of memory" in outcome.err) == (2, True)
    else:
        pretend.memory.capacity *= 1.1
        outcome = cycletrain(*sweep, "batch_size=5,4", own_term("fails_at_large_batches"))
        assert (outcome.status, "a bug of the user's" in outcome.err) == (1, True)
    assert metrics(tmp_path / "sweep/1")[-1]["step"] == 5
