"""Users' own classes, and the rule for saved files that name them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support import ROOT, metrics, photo, refusal, save_image, succeed, summary, tiny, train

OWN_GENERATOR = ("generator._target_=tests.plugins.Tiny", "~generator.width", "~generator.depth")


@pytest.fixture
def run(tmp_path, photos):
    return train(tmp_path / "run", photos)


def edit_metadata(run, **changes):
    path = run / "generator.safetensors"
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    state = {key: value.clone() for key, value in load_file(path).items()}
    save_file(state, path, {key: value for key, value in (metadata | changes).items() if value is not None})


@pytest.mark.slow
def test_a_network_beside_the_user_plugs_in(tmp_path, photos):
    shutil.copy(ROOT / "tests/plugins.py", tmp_path / "my_networks.py")
    (tmp_path / "conf/generator").mkdir(parents=True)
    (tmp_path / "conf/generator/mine.yaml").write_text(
        "_target_: my_networks.Tiny\nchannels: 3\nscale: ${scale}\n"
    )
    words = tiny("run", photos, "--config-dir", "conf", "generator=mine", "ema_decay=0.9")
    # -P keeps the current folder off the path, as it is for an installed command.
    subprocess.run([sys.executable, "-P", "-m", "cycletrain", *words], cwd=tmp_path, check=True)
    assert summary(tmp_path / "run")["psnr"] > 20


@pytest.mark.parametrize(
    "loss",
    [
        "{_target_:tests.plugins.edges,power:2}",
        "{_target_:torch.nn.MSELoss}",
        "{_target_:kornia.losses.SSIMLoss,window_size:5}",
    ],
)
def test_a_loss_class_or_function_plugs_in_and_is_logged(tmp_path, photos, loss):
    run = train(tmp_path, photos, f"+losses.generator.own={{weight:3,loss:{loss}}}", "recipe=supervised")
    row = {key.removeprefix("train/generator/"): value for key, value in metrics(run)[-1].items()}
    assert row["own"] > 0
    weighted = 0.1 * row["charbonnier"] + 0.9 * row["dssim"] + 0.5 * row["identity"] + 3 * row["own"]
    assert row["loss"] == pytest.approx(weighted, rel=1e-5)


def test_a_term_without_a_gradient_gets_one_warning(tmp_path, photos):
    said = succeed(*tiny(tmp_path, photos, "+losses.generator.own.loss._target_=tests.plugins.detached")).err
    assert said.count("The loss term generator/own has no gradient") == 1


def test_a_network_that_needs_even_sizes_is_tried_on_each_validation_size_first(tmp_path, photos):
    save_image(tmp_path / "val/even.png", photo("coffee")[:128, :128])
    words = ("generator._target_=tests.plugins.EvenOnly", *OWN_GENERATOR[1:], f"data.val_hr={tmp_path}/val")
    succeed("evaluate", train(tmp_path / "run", photos, *words), tmp_path / "val", "--trust")
    save_image(tmp_path / "val/odd.png", photo("coffee")[:100, :128])
    assert "fail on the validation image odd" in refusal(*tiny(tmp_path / "other", photos, *words))


def test_a_saved_foreign_class_needs_trust_everywhere(tmp_path, photos):
    run = train(tmp_path / "run", photos, *OWN_GENERATOR, "trust=true")
    for model in (run, run / "generator.safetensors", run / "last.ckpt"):
        message = refusal("evaluate", model, photos)
        assert "tests.plugins.Tiny" in message
        assert "add --trust" in message
        succeed("evaluate", model, photos, "--trust")
    for words in (
        ("train", f"resume={run}", "steps=5"),
        tiny(tmp_path / "tuned", photos, f"init_from={run}"),
    ):
        assert "add trust=true" in refusal(*words)
        succeed(*words, "trust=true")
    assert "add trust=true" in refusal("train", f"resume={run}", "steps=6")
    # The user's own command line names the class, so the file need not be trusted.
    train(tmp_path / "named", photos, f"init_from={run}", *OWN_GENERATOR)


def marking_nodes(mark):
    """Nodes that would make a folder if they were built."""
    call = {"_target_": "os.mkdir", "_args_": [str(mark)]}
    ours = {"_target_": "cycletrain.networks.Compact", "channels": 1, "scale": 4}
    return [
        call,
        call | {"_target_": "cycletrain.runs.folder.os.mkdir"},
        ours | {"width": call},
        ours | {"_args_": [[call]]},
        ours | {"width": f"${{oc.create:{{_target_:os.mkdir,_args_:[{mark}]}}}}"},
        call | {"_target_": "${name}", "name": "os.mkdir"},
    ]


def test_a_strangers_file_runs_nothing_through_a_target(run, tmp_path, photos):
    mark = tmp_path / "mark"
    config = yaml.safe_load((run / "config.yaml").read_text())
    for node in marking_nodes(mark):
        edit_metadata(run, network=json.dumps(node))
        assert "--trust" in refusal("evaluate", run, photos)
        assert "trust=true" in refusal(*tiny(tmp_path / "tuned", photos, f"init_from={run}"))
        for key in ("generator", "recipe"):
            (run / "config.yaml").write_text(yaml.safe_dump(config | {key: node, "trust": True}))
            assert "trust=true" in refusal("train", f"resume={run}")
    assert not mark.exists()


def test_a_strangers_checkpoint_runs_nothing_through_pickle_even_with_trust(run, tmp_path, photos):
    class Marker:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "mark",)

    torch.save({"state_dict": Marker()}, run / "last.ckpt")
    assert "It was not loaded" in refusal("evaluate", run / "last.ckpt", photos, "--trust")
    assert "It was not loaded" in refusal("train", f"resume={run}", "trust=true")
    assert not (tmp_path / "mark").exists()


def test_weights_of_another_origin_or_version_are_refused(run, photos):
    for changes, message in [
        ({"network": "{"}, "record of the network is incomplete"),
        ({"format_version": "2"}, "Upgrade cycletrain"),
        ({"format_version": None}, "not written by cycletrain"),
    ]:
        edit_metadata(run, **changes)
        assert message in refusal("evaluate", run, photos)
    (run / "generator.safetensors").write_bytes(b"short")
    assert "is damaged" in refusal("evaluate", run, photos)
