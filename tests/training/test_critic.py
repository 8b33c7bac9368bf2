import pytest

from cycletrain.training.callbacks import health as critic
from tests.support import metrics, succeed, tiny

WORDS = (
    "recipe=adversarial",
    "scale=2",
    "generator.width=4",
    "generator.depth=1",
    "critic.width=8",
    "log_every=5",
    "color=luma",
    "losses.generator.texture.weight=0",
)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(critic, "PATIENCE", 20)


def test_a_sound_game_logs_its_scores_and_gets_no_warning(tmp_path, photos):
    assert "warning" not in succeed(*tiny(tmp_path, photos, *WORDS, "steps=40")).err
    last = metrics(tmp_path)[-1]
    assert last["train/critic/real_score"] > last["train/critic/fake_score"]
    assert 0.5 < last["train/critic/accuracy"] < 0.99


def test_a_critic_that_has_won_gets_one_warning(tmp_path, photos):
    frozen = ("generator=edsr", "optim.generator.learning_rate=0", "optim.critic.learning_rate=0.02")
    said = succeed(*tiny(tmp_path, photos, *WORDS, *frozen, "losses.critic.r1.weight=0", "steps=100")).err
    assert (said.count("warning: The critic has won"), said.count("collapsed")) == (1, 0)


def test_a_critic_that_has_collapsed_gets_one_warning(tmp_path, photos):
    said = succeed(*tiny(tmp_path, photos, *WORDS, "critic._target_=tests.plugins.Blind", "steps=50")).err
    assert (said.count("warning: The critic has collapsed"), said.count("won")) == (1, 0)
