"""The command line and Hydra."""

import shutil
import subprocess
import sys

import pytest
import yaml

from cycletrain.config.defaults import CONF_DIR
from tests.support import (
    TINY,
    needed_folders,
    refusal,
    saved_config,
    snapshot,
    succeed,
    summary,
    tiny,
    train,
    wandb_history,
    weights,
)


@pytest.mark.parametrize(
    "choice", sorted(f"{path.parent.name}={path.stem}" for path in CONF_DIR.glob("*/*.yaml"))
)
def test_every_shipped_config_trains(tmp_path, photos, choice):
    words = [choice, *needed_folders([choice], photos), "steps=1", "batch_size=1", "generator.depth=1"]
    words += ["recipe=adversarial"] if choice.startswith(("critic", "gan")) else []
    words += ["critic.depth=3"] if choice == "critic=vgg" else []
    needs_spandrel = "networks.Spandrel" in (CONF_DIR / f"{choice.replace('=', '/')}.yaml").read_text()
    if needs_spandrel or choice in ("experiment=tune_losses", "experiment=texture_gpu"):
        pytest.skip("test_spandrel.py, test_sweeps.py and losses/test_perceptual.py train these")
    run = train(tmp_path, photos, *words, "compile=false")
    assert summary(run)["steps"] == 1
    assert ("generator" in weights(run), "critic" in weights(run)) == (
        True,
        bool(saved_config(run)["critic"]),
    )


def test_the_help_lists_every_shipped_config():
    lines = succeed("train", "--help").out.splitlines()
    rows = {words[0]: words[1:] for line in lines if (words := line.replace(",", "").split())}
    for group in (each for each in CONF_DIR.iterdir() if each.is_dir()):
        assert set(rows[group.name]) == {path.stem for path in group.glob("*.yaml")}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stpes=3", "Unknown key stpes. The nearest valid key is steps."),
        ("+stpes=3", "Unknown key stpes. The nearest valid key is steps."),
        ("++data.val_rh=x", "nearest valid key is data.val_hr."),
        ("dta.hr=x", "nearest valid key is data.hr."),
        ("+wanbd.mode=offline", "nearest valid key is wandb.mode."),
        ("recipie=dual", "nearest valid key is recipe."),
        ("optim.generator.lr=0.1", "nearest valid key is optim.generator.learning_rate."),
        ("optim.generator.optimizer._target_=torch.optim.Adamw", "nearest valid name is torch.optim.AdamW."),
        ("learning_rate=0.1", "learning_rate."),
        ("generator.widht=3", "nearest valid key is generator.width."),
        ("+generator.widht=3", "nearest valid key is generator.width."),
        (
            "+optim.generator.optimizer.weight_decy=1",
            "nearest valid key is optim.generator.optimizer.weight_decay.",
        ),
        ("optim.generator.optimizer.eps=1", "write +optim.generator.optimizer.eps="),
        ("losses.generator.cylce.weight=2", "nearest valid key is losses.generator.cycle.weight."),
        ("+losses.generator.cylce.weight=2", "nearest valid key is losses.generator.cycle."),
        ("+losses.generator.cycle.wieght=2", "nearest valid key is losses.generator.cycle.weight."),
        ("generator=esdr", "Unknown generator 'esdr'. The nearest is edsr"),
        (
            "generator._target_=cycletrain.networks.Compcat",
            "nearest valid name is cycletrain.networks.Compact.",
        ),
        ("generator._target_=nowhere.Net", "cannot be imported"),
        ("scale=5", "scale is 5, but should be 1, 2, 3, 4 or 8."),
        ("color=grey", "color is 'grey', but should be 'luma' or 'rgb'."),
        ("precision=16", "precision is 16"),
        ("steps=0", "steps is 0"),
        ("steps=1.5", "steps is 1.5"),
        ("steps=true", "steps is True"),
        ("steps=1,2", "--multirun"),
        ("steps=${nothing}", "steps has no value"),
        ("~steps", "steps is missing"),
        ("steps", "Write KEY=VALUE"),
        ("data.lr=[a,b]", "as many folders as data.hr"),
        ("compile=maybe", "compile is 'maybe'"),
        ("seed=-1", "seed is -1"),
        ("devices=3", "their product must divide batch_size (4)"),
        ("accumulate=3", "must divide batch_size (4)"),
        ("patch_size=10", "at least 11"),
        ("patch_size=60", "The largest allows patch_size=25."),
        ("max_norm=0", "max_norm is 0"),
        ("ema_decay=1", "ema_decay is 1"),
        ("data.zooms=[2]", "data.zooms is [2]"),
        ("data.zooms=[0.1]", "Add 1 to data.zooms"),
        ("data.val_lr=x", "data.val_hr is not"),
        ("data.hr=/no/such/folder", "/no/such/folder does not exist."),
        ("generator.width=0", "width is 0"),
        ("generator.scale=2", "The generator returned (1, 3, 24, 24), but with scale=4"),
        ("generator.channels=1", "A network of one channel needs color=luma"),
        ("optim.generator.learning_rate=-1", "optim.generator.learning_rate is -1"),
        ("optim.generator.learning_rate=nan", "optim.generator.learning_rate is nan"),
        ("optim.generator.schedule.shape=step", "must be one of constant, linear"),
        ("+optim.generator.optimizer.lr=1", "Set optim.generator.learning_rate."),
        ("+optim.generator.optimizer.betas=[2.0,0.9]", "Invalid beta"),
        ("optim.generator.optimizer._target_=torch.optim.LBFGS", "closure"),
        ("losses.generator.cycle.weight=-1", "losses.generator.cycle.weight is -1"),
        ("losses.generator.cycle.of=cylce", "The nearest is cycle."),
        ("losses.generator.charbonnier.loss.epsilon=0", "epsilon is 0"),
        ("+losses.generator.ssim.loss._target_=cycletrain.losses.SSIMLoss", "needs another name"),
        ("+losses.generator.own.loss._target_=tests.plugins.per_image", "must return a scalar"),
        ("wandb.mode=online", "not logged in"),
        ("wandb.project=a/b", "wandb.project is 'a/b'"),
        ("wandb.nmae=a", "nearest valid key is wandb.name."),
        ("wandb.log_model=best", "wandb.log_model is 'best'"),
        ("monitor=ssim", "The nearest is val/ssim."),
        ("monitor_mode=up", "should be 'min' or 'max'"),
        ("patience=0", "patience is 0"),
        ("max_time=600", "DD:HH:MM:SS"),
        ("max_time={minuts:5}", "DD:HH:MM:SS"),
        ("bug=burn-2007", "The nearest name is burn-2077."),
        ("bug=rank-drift", "it lives in the exchange between processes"),
        ("--sede=1", "nearest valid key is seed."),
        ("hydra.run.dir=other", "both name the run folder"),
        ("+lr=0.1", "Unknown key lr."),
        ("init_from=bicubic", "has no weights"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, monkeypatch, photos, override, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(*tiny("run", photos, override))
    assert list(tmp_path.iterdir()) == []


def test_the_nearest_key_is_one_that_the_chosen_recipe_has():
    said = refusal("train", "recipe=few_pairs", "losses.generator.dssim.weight=0")
    assert "nearest valid key is losses.generator.charbonnier.weight." in said


def test_several_mistakes_share_one_message(tmp_path, photos):
    assert "The config has 3 problems" in refusal(*tiny(tmp_path, photos, "+sed=1", "scale=5", "steps=0"))


def test_paths_need_no_quoting(tmp_path, monkeypatch, photos):
    monkeypatch.chdir(tmp_path)
    odd = shutil.copytree(photos, tmp_path / "été, it's (a=1) [x]")
    succeed(*tiny("007", odd.name))
    assert saved_config(tmp_path / "007")["data"]["hr"] == str(odd)


def test_unnamed_runs_never_share_a_folder(tmp_path, monkeypatch, photos):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hydra.core.utils.datetime", type("Still", (), {"now": lambda: Noon()}))

    class Noon:
        def strftime(self, _):
            return "noon"

    for _ in range(2):
        succeed("train", f"data.hr={photos}", "steps=1", *TINY)
    assert sorted(path.parent.name for path in tmp_path.glob("runs/*/summary.json")) == ["noon", "noon-2"]
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_own_configs_join_ours(tmp_path, photos):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    text = "# @package _global_\ndefaults:\n  - override /recipe: dual\nscale: 2\n"
    (tmp_path / "conf/experiment/mine.yaml").write_text(text, newline="\r\n")
    run = train(tmp_path / "run", photos, "--config-dir", tmp_path / "conf", "experiment=mine")
    assert saved_config(run)["recipe"]["_target_"] == "cycletrain.recipes.Dual"
    assert saved_config(run)["generator"]["scale"] == 2


def test_a_config_that_ours_would_hide_is_refused(tmp_path, photos):
    (tmp_path / "generator").mkdir()
    (tmp_path / "generator/small.yaml").write_text("width: 8")
    assert "small.yaml would be ignored" in refusal(*tiny(tmp_path / "run", photos, "--config-dir", tmp_path))


def test_a_runs_config_repeats_the_run(tmp_path, photos):
    first = train(tmp_path / "first", photos, "seed=3", "scale=2")
    succeed("train", "--config-dir", first, "--config-name", "config", f"run_dir={tmp_path / 'second'}")
    assert summary(tmp_path / "second")["psnr"] == pytest.approx(summary(first)["psnr"], abs=0.01)


def test_a_sweep_gives_each_job_its_folder_and_wandb_run(tmp_path, photos):
    sweep = tmp_path / "sweep"
    succeed(*tiny(sweep, photos, "-m", "seed=5,6", "wandb.mode=offline"))
    assert [saved_config(sweep / job)["seed"] for job in "01"] == [5, 6]
    assert [[row["_step"] for row in wandb_history(sweep / job)] for job in "01"] == [[1, 4], [1, 4]]
    before = snapshot(sweep)
    assert "not an empty folder" in refusal(*tiny(sweep, photos, "-m", "seed=7,8"))
    assert snapshot(sweep) == before


def test_a_sweep_goes_on_after_a_refused_job(tmp_path, photos):
    message = refusal(*tiny(tmp_path / "sweep", photos, "-m", "scale=5,2,7"))
    assert "Job 0" in message
    assert "scale is 7" in message
    assert summary(tmp_path / "sweep/1")["steps"] == 4


def test_cfg_prints_the_config():
    assert (
        yaml.safe_load(succeed("train", "--cfg", "job", "--resolve", "color=rgb").out)["generator"][
            "channels"
        ]
        == 3
    )


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], ["evaluate", "--help"]])
def test_help_needs_no_heavy_import(words):
    command = [sys.executable, "-X", "importtime", "-m", "cycletrain", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "usage: cycletrain" in done.stdout
    assert not {"torch", "hydra", "numpy"} & {
        line.split("|")[-1].strip() for line in done.stderr.splitlines()
    }


def test_configs_saved_on_windows_work(tmp_path, photos):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    file, text = tmp_path / "conf/experiment/mine.yaml", "# @package _global_\r\n# é\r\nscale: 2\r\n"
    words = ("--config-dir", tmp_path / "conf", "experiment=mine")
    file.write_bytes(text.encode("utf-8-sig"))
    run = train(tmp_path / "run", photos, *words)
    assert saved_config(run)["scale"] == 2
    (run / "config.yaml").write_bytes(
        (run / "config.yaml").read_text().replace("\n", "\r\n").encode("utf-8-sig")
    )
    succeed("train", f"resume={run}", "steps=5")
    file.write_bytes(text.encode("utf-16"))
    assert "is not UTF-8" in refusal(*tiny(tmp_path / "other", photos, *words))


@pytest.mark.parametrize("name", ["[2024]", "a, b (é)", "'tis"])
def test_a_relative_folder_may_look_like_hydras_own_syntax(tmp_path, photos, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos, name)
    succeed(*tiny("[run], 1", name, "-m", "seed=0,1"))
    assert saved_config(tmp_path / "[run], 1/1")["data"]["hr"] == str(tmp_path / name)


def test_a_list_of_folders_needs_no_quotes_either(tmp_path, photos):
    other = shutil.copytree(photos, tmp_path / "été (2)")
    assert saved_config(train(tmp_path / "run", f"[{photos}, {other}]"))["data"]["hr"] == [
        str(photos),
        str(other),
    ]


@pytest.mark.slow
def test_the_overfitting_check_learns_its_one_patch(tmp_path, photos):
    succeed(
        "train",
        "experiment=overfit",
        f"data.hr={photos}",
        f"run_dir={tmp_path}",
        "steps=150",
        "wandb.mode=disabled",
    )
    assert summary(tmp_path)["psnr"] > summary(tmp_path)["bicubic_psnr"] + 4
