"""The catalogue's bugs inside real recipes."""

import json

import pytest

from cycletrain.bugs import catalogue, mxnet_15120
from cycletrain.bugs.live import LIVE, ONLY_A_SCRIPT, functions, graphs
from cycletrain.runs.metrics_file import read_rows
from tests.support import (
    TINY,
    assert_same_weights,
    refusal,
    succeed,
    summary,
    tiny,
    train,
    update_distances,
    wandb_runs,
)

SMALL = ("generator.width=8", "generator.depth=1", "steps=2", "precision=fp32")
GAN = ("recipe=adversarial", "gan=wgan_gp", "critic.width=4")
WRONG = "wrong"
# Each network's gradient error at the two steps: by arithmetic where that gives one, else right or wrong.
SILENT = {
    "mxnet-15120": {"critic": (WRONG, WRONG)},
    "missing-create-graph": {"critic": (WRONG, WRONG)},
    "stable-dreamfusion-158": {"generator": (WRONG, WRONG), "degenerator": (0, 0)},
    "taichi-8101": {"generator": (WRONG, WRONG), "degenerator": (WRONG, WRONG)},
    "broadcast-loss": {"generator": (WRONG, WRONG), "degenerator": (0, 0)},
    "double-activation": {"critic": (WRONG, WRONG)},
    "unused-loss": {"generator": (WRONG, WRONG), "degenerator": (0, 0)},
    "wrong-sign": {"generator": (WRONG, WRONG), "degenerator": (0, 0)},
    "discarded-grad": {"generator": (1, 1), "degenerator": (0, 0)},
    # These three spoil the update, and not the gradient.
    "duplicate-optimizer": {"generator": (0, 0)},
    "ineffective-clip": {"generator": (0, 0)},
    "weights-never-move": {"generator": (0, 0)},
    "cross-loss-leak": {"generator": (WRONG, WRONG), "degenerator": (WRONG, WRONG)},
    "dead-loss-term": {"generator": (WRONG, WRONG), "degenerator": (0, 0)},
    "optimizer-coverage": {"generator": (0, 0), "degenerator": (1, 1)},
    "params-cut-from-graph": {"generator": ("any", WRONG), "degenerator": ("any", WRONG)},
    "partial-step": {"generator": (1, 0), "degenerator": (0, 0)},
    "scale-changed-between-steps": {"generator": (0.5, 0.5), "degenerator": (0, 0)},
    "scaled-grads-used-raw": {"generator": (1, 1), "degenerator": (1, 1)},
    "stale-autocast-cache": {"generator": (0, WRONG), "degenerator": (0, WRONG)},
    "stale-grad": {"generator": (0, WRONG), "degenerator": (0, WRONG)},
    "stale-weights-fused": {"generator": (WRONG, WRONG), "degenerator": (0, 0)},
}
LOUD = {
    "burn-2077": "RuntimeError: Trying to backward through the graph a second time",
    "pytorch-1569": "has no attribute 'convolution'",
    "stale-weights": "modified by an inplace operation",
}
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


@pytest.fixture(scope="module")
def right(tmp_path_factory, photos):
    return {words: train(tmp_path_factory.mktemp("right"), photos, *SMALL, *words) for words in ((), GAN)}


def test_every_entry_trains_or_says_why_not():
    assert sorted([*LIVE, *ONLY_A_SCRIPT]) == sorted(bug.name for bug in catalogue())
    assert LIVE.keys() == {*SILENT, *LOUD, "graph-retention", "non-finite-loss-term"}


@pytest.mark.parametrize("bug", SILENT)
def test_a_silent_bug_spoils_the_gradients_that_it_should(tmp_path, photos, right, bug):
    words = GAN if "critic" in SILENT[bug] else ()
    run = train(tmp_path, photos, *SMALL, *words, f"bug={bug}")
    errors = read_rows(run / "gradient_errors.csv")
    for network, expected in SILENT[bug].items():
        for step, each in enumerate(expected, start=1):
            found = errors[step][network]
            assert (
                found > 1e-5
                if each == WRONG
                else each == "any" or found == pytest.approx(each, abs=1e-3 * each + 1e-7)
            )
    assert max(update_distances(run, right[words]).values()) > 0


def test_measuring_the_error_changes_nothing_and_a_bug_resumes(tmp_path, photos):
    words = (
        *SMALL,
        "bug=taichi-8101",
        "optim.generator.schedule.shape=constant",
        "optim.degenerator.schedule.shape=constant",
    )
    run = train(tmp_path / "measured", photos, *words)
    assert "has bug=taichi-8101" in succeed("train", f"resume={run}", "steps=4").err
    assert list(read_rows(run / "gradient_errors.csv")) == [1, 2, 3, 4]
    assert_same_weights(run, train(tmp_path / "not", photos, *words, "steps=4", "gradients_every=null"))


def test_the_catalogues_fixed_log_gives_the_right_run(tmp_path, photos, right, monkeypatch):
    monkeypatch.setattr(functions.WrongSecondDerivative, "log", mxnet_15120.Fixed)
    run = train(tmp_path, photos, *SMALL, *GAN, "bug=mxnet-15120")
    assert max(row["critic"] for row in read_rows(run / "gradient_errors.csv").values()) < 1e-5


def test_a_leak_is_what_a_plain_backward_leaves(tmp_path, photos, monkeypatch):
    ours = train(tmp_path / "ours", photos, *SMALL, "bug=cross-loss-leak")

    def plainly(self, loss, *owners, retain_graph=False):
        self.has_struck = True
        loss.backward(retain_graph=True)
        self.updater._pending.update(owners)

    monkeypatch.setattr(graphs.Leak, "backward", plainly)
    assert_same_weights(ours, train(tmp_path / "plain", photos, *SMALL, "bug=cross-loss-leak"), atol=1e-6)


@pytest.mark.parametrize("bug", LOUD)
def test_a_loud_bug_shows_pytorchs_error_and_the_earlier_backward(tmp_path, photos, bug):
    message = refusal(*tiny(tmp_path, photos, *SMALL, f"bug={bug}"))
    assert LOUD[bug] in message
    assert "In the backward for generator (cycle.py:" in message
    assert "earlier, in the backward for degenerator (cycle.py:" in message


def test_bugs_that_end_a_run_later(tmp_path, photos, monkeypatch):
    assert "weights are NaN" in refusal(*tiny(tmp_path / "nan", photos, *SMALL, "bug=non-finite-loss-term"))
    monkeypatch.setattr(graphs, "_MOST_RETAINED", 2**23)
    assert "MB of activations" in refusal(
        *tiny(tmp_path / "kept", photos, *SMALL, "steps=20", "bug=graph-retention")
    )


@pytest.mark.parametrize("bug", ["burn-2077", "mxnet-15120", "partial-step", "stale-weights-fused"])
def test_a_bug_that_cannot_strike_is_refused(tmp_path, photos, bug):
    assert "would change nothing here. It needs" in refusal(
        *tiny(tmp_path / "run", photos, "recipe=supervised", f"bug={bug}")
    )
    assert not (tmp_path / "run").exists()


def twins(folder, photos, bug, *words):
    command = (
        "bugs",
        bug,
        "--train",
        "--json",
        f"run_dir={folder}",
        f"data.hr={photos}",
        *TINY,
        *SMALL,
        *words,
    )
    return json.loads(succeed(*command).out)


def test_twins_and_every_mark_of_a_bug(tmp_path, photos, right):
    scores = twins(tmp_path / "both", photos, "dead-loss-term", "wandb.mode=offline")
    broken, fixed = tmp_path / "both/broken", tmp_path / "both/fixed"
    assert scores == {
        each.name: {key: summary(each)[key] for key in ("psnr", "ssim")} for each in (broken, fixed)
    }
    assert_same_weights(fixed, right[()])
    (one,), (other,) = wandb_runs(broken), wandb_runs(fixed)
    assert (one.run_group, other.run_group, list(one.tags), list(other.tags)) == (
        "both",
        "both",
        ["bug", "bug:dead-loss-term"],
        [],
    )
    page = (tmp_path / "both/report.html").read_text()
    assert all(part in page for part in ('alt="broken"', 'alt="fixed"', "generator&#39;s gradient error"))

    mark, exported = "bug=dead-loss-term", tmp_path / "exported.safetensors"
    assert mark in (broken / "report.html").read_text()
    assert mark in succeed("compare", broken, "--output", tmp_path / "page.html").out
    assert mark in succeed("export", broken / "last.ckpt", exported).err
    assert mark in succeed("evaluate", exported, photos).err
    assert mark in succeed(*tiny(tmp_path / "tuned", photos, f"init_from={broken / 'best'}", "steps=1")).err
    assert "bug" not in summary(fixed)


def test_a_loud_twin_is_an_error_text(tmp_path, photos):
    scores = twins(tmp_path, photos, "burn-2077")
    assert LOUD["burn-2077"] in scores["broken"]
    assert scores["fixed"]["ssim"] == summary(tmp_path / "fixed")["ssim"]
    assert LOUD["burn-2077"] in (tmp_path / "report.html").read_text()
