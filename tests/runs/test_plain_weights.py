"""State dicts that other trainers saved, as the first weights of a network that the user names."""

import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from cycletrain.errors import Refusal
from cycletrain.networks import EDSR, RRDB, Compact, UNetCritic
from cycletrain.runs.foreign import read_plain
from cycletrain.runs.weights import SavedNetwork, read_model
from tests.support import NARROW, refusal, saved_config, succeed, tiny, train

BRIEF = ("recipe=supervised", "steps=1", "fast=false")


class Theirs(nn.Sequential):
    def __init__(self, upscale):
        super().__init__(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 3 * upscale**2, 1), nn.PixelShuffle(upscale))


@pytest.fixture(autouse=True)
def without_spandrel(monkeypatch):
    monkeypatch.setitem(sys.modules, "spandrel", None)


def prefixed(state, prefix="module."):
    return {prefix + key: value for key, value in state.items()}


def first_weights(run):
    return load_file(run / "initial/generator.safetensors")


def plain(path):
    return SavedNetwork(
        path, "generator", {"_target_": "any"}, 4, "rgb", read_plain(path, trust=False), plain=True
    )


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
@pytest.mark.parametrize("entry", [None, "params_ema", "params", "state_dict"])
def test_a_state_dict_is_found_however_it_is_wrapped(tmp_path, entry, prefix):
    state, network = Theirs(4).state_dict(), Theirs(4)
    content = prefixed(state, prefix)
    torch.save({"epoch": 3, entry: content} if entry else content, tmp_path / "a.pth")
    plain(tmp_path / "a.pth").load_into(network)
    torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0)


def test_the_average_is_preferred_and_a_networks_own_module_is_kept(tmp_path):
    last, average, network = (nn.ModuleDict({"module": Theirs(2)}) for _ in range(3))
    torch.save({"params": last.state_dict(), "params_ema": average.state_dict()}, tmp_path / "a.pth")
    plain(tmp_path / "a.pth").load_into(network)
    torch.testing.assert_close(network.state_dict(), average.state_dict())


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ([torch.ones(1)], "holds a list"),
        ({}, "holds nothing"),
        ({"G": {"a": torch.ones(1)}, "D": {"a": torch.ones(1)}}, r"\(G, D\)"),
        ({"a": torch.ones(1, device="meta")}, r"\(a\)"),
        (nn.Linear(1, 1), "objects other than tensors"),
    ],
)
def test_what_is_no_state_dict_is_refused(tmp_path, content, said):
    torch.save(content, tmp_path / "a.pth")
    with pytest.raises(Refusal, match=said):
        read_plain(tmp_path / "a.pth", trust=False)


def test_a_users_class_is_fine_tuned_from_x4_to_x2_when_asked(tmp_path, photos):
    state = Theirs(4).state_dict()
    save_file(prefixed(state), file := tmp_path / "x4.safetensors")
    (tmp_path / "generator").mkdir()
    (tmp_path / "generator/theirs.yaml").write_text(f"_target_: {__name__}.Theirs\nupscale: ${{scale}}\n")
    words = (*BRIEF, f"init_from={file}", "generator=theirs", "--config-dir", tmp_path)
    torch.testing.assert_close(first_weights(train(tmp_path / "x4", photos, *words)), state)

    shapes = "1.weight has shape (48, 4, 1, 1), not (12, 4, 1, 1); its 1.bias has shape (48,), not (12,)"
    said = refusal(*tiny(tmp_path / "x2", photos, "scale=2", *words))
    assert shapes in said
    assert "partial_weights=true" in said
    said = succeed(*tiny(tmp_path / "x2", photos, "scale=2", "partial_weights=true", *words)).err
    assert shapes in said
    assert "2 of its 4 tensors" in said
    assert first_weights(tmp_path / "x2")["0.weight"].equal(state["0.weight"])

    other = (*BRIEF, f"init_from={file}", "partial_weights=true")
    assert "add generator=NAME" in refusal(*tiny(tmp_path / "no", photos, *other))
    said = refusal(*tiny(tmp_path / "no", photos, *other, *NARROW))
    assert "it has no body.0.weight, body.0.bias" in said
    assert "the network has no" in said


def test_a_run_of_ours_changes_its_scale_when_asked(tmp_path, photos):
    run = train(tmp_path / "x4", photos, "steps=1", *NARROW)
    words = (f"init_from={run}", "scale=2", "steps=1")
    assert "partial_weights=true" in refusal(*tiny(tmp_path / "x2", photos, *words))
    tuned = train(tmp_path / "x2", photos, *words, "partial_weights=true")
    before, after = load_file(run / "generator.safetensors"), first_weights(tuned)
    assert {key for key in before if not before[key].equal(after[key])} == {"body.4.weight", "body.4.bias"}
    assert read_model(tuned)["generator"].rebuild(trust=False)(torch.rand(1, 3, 5, 5)).shape[-1] == 10


def test_our_networks_take_the_layout_of_their_weights_and_keep_it(tmp_path, photos):
    generator, critic = RRDB(3, 2, 8, 1, 4, unshuffle=True), UNetCritic(3, 4, original=True)
    torch.save({"params_ema": generator.state_dict()}, tmp_path / "g.pth")
    torch.save({"params": critic.state_dict()}, tmp_path / "d.pth")
    words = ("recipe=adversarial", "scale=2", "generator=rrdb", *NARROW, "generator.growth=4", "steps=1")
    words += ("critic=unet", "critic.width=4", "optim.critic.learning_rate=0")
    given = (f"init_from={tmp_path / 'g.pth'}", f"+weights.critic={tmp_path / 'd.pth'}")
    run = train(tmp_path / "run", photos, *words, *given)
    succeed(*tiny(run, photos, *words, *given, f"resume={run}", "steps=2"))
    torch.testing.assert_close(first_weights(run), generator.state_dict())
    again = train(tmp_path / "again", photos, *words, f"init_from={run}")
    assert load_file(again / "critic.safetensors")["conv4.weight_orig"].equal(critic.conv4.weight_orig)
    said = refusal(*tiny(tmp_path / "no", photos, *words, *given, "+critic.original=false"))
    assert "the network has no conv0.weight" in said


def test_a_plain_edsr_has_basicsrs_range_unless_the_config_says(tmp_path, photos):
    torch.save(EDSR(3, 4, 8, 1).state_dict(), tmp_path / "a.pth")
    words = (*BRIEF, "generator=edsr", *NARROW, f"+weights.generator={tmp_path / 'a.pth'}")
    node = saved_config(train(tmp_path / "run", photos, *words, "+generator.mean=0.5"))["generator"]
    assert (node["pixel_range"], node["mean"]) == (255, 0.5)


def test_a_mismatch_names_a_few_keys_and_counts_the_rest(tmp_path):
    torch.save(Compact(3, 4, 8, 1).state_dict() | {"\x1b[2J": torch.ones(1)}, tmp_path / "a.pth")
    said = plain(tmp_path / "a.pth").mismatch(Compact(3, 4, 8, 4))
    assert said.startswith("it has no body.5.weight, body.6.weight, body.6.bias")
    assert r"and 3 more; the network has no \x1b[2J; its body.4.weight has shape" in said
