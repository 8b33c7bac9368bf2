"""What earlier releases stored becomes today's config, and today's defaults are written in one way."""

import shutil

import pytest
import yaml
from omegaconf import OmegaConf
from pydantic import BaseModel

from cycletrain.config.defaults import CONF_DIR
from cycletrain.config.keys import leaves
from cycletrain.config.migrations import migrate
from cycletrain.config.settings import OptimSettings, Settings, check_settings
from cycletrain.runs.checkpoint import RECORD_KEY, read_checkpoint
from cycletrain.runs.folder import RunFolder
from cycletrain.training.api import request_of
from cycletrain.training.build.start import find_start
from tests.support import ROOT, refusal, saved_config, succeed

STORED = ROOT / "tests/runs/stored"
RULES_1 = {"hold_out": "files", "read": "basic", "strict": False, "val_share": 0.0, "workers": 0}
RULES_2 = {"hold_out": "copies", "read": "auto", "strict": False, "val_share": 0.2, "workers": 0}
TODAY = {"hold_out": "scenes", "read": "auto", "strict": True, "val_share": 0.2, "workers": 0}
REPLACED = "For data.rules=2, write data.hold_out=copies data.strict=false."


def data_keys(config):
    assert "rules" not in config["data"]
    return {key: config["data"][key] for key in TODAY}


def printed(*words):
    return yaml.safe_load(succeed("train", *words, "--cfg=job").out)


@pytest.mark.parametrize("run", sorted(STORED.glob("format_*")), ids=lambda path: path.name)
def test_a_stored_config_gets_explicit_values_however_it_is_opened(run):
    expected = RULES_2 if "0f6f891" in run.name else RULES_1
    config = RunFolder(run).read_config()
    assert data_keys(config) == expected
    assert data_keys(read_checkpoint(run / "last.ckpt")[RECORD_KEY]["config"]) == expected
    assert data_keys(printed(f"--config-dir={run}", "--config-name=config", "trust=true")) == expected
    assert migrate(config) == config
    kept = {key: value for key, value in leaves(saved_config(run)).items() if key != "data.rules"}
    assert kept.items() <= leaves(config).items()


def test_the_keys_that_the_first_release_lacked_have_the_values_that_it_ran_with():
    """If this fails, a default has changed: give its old value in migrations.py."""
    settings = leaves(check_settings(RunFolder(STORED / "format_1").read_config()).stored())
    expected = dict.fromkeys(("noise", "critic", "degradation", "calibration", "patience", "max_time", "bug"))
    expected |= {"data.invert": False, "data.overfit": False, "freeze": [], "monitor": "val/psnr"}
    expected |= {"losses.generator.cycle.every": 1, "optim.generator.ema_decay": None}
    assert {key: settings[key] for key in expected} == expected


def test_todays_config_is_left_as_it_is():
    config = find_start(request_of([], None)).settings.stored()
    assert data_keys(config) == TODAY
    assert migrate(config) == config


def test_a_users_own_file_in_a_run_folder_gets_todays_defaults(tmp_path):
    run = shutil.copytree(STORED / "format_1", tmp_path / "run")
    (run / "mine.yaml").write_text("defaults: [train, _self_]\nrun_dir: out\ndata: {invert: true}")
    assert data_keys(printed(f"--config-dir={run}", "--config-name=mine", "trust=true")) == TODAY


@pytest.mark.parametrize("words", [["data.rules=2"], ["+data.rules=2"], ["experiment=mine"]])
def test_data_rules_is_refused_with_its_replacement(tmp_path, words):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\ndata: {rules: 2}")
    assert REPLACED in refusal("train", f"--config-dir={tmp_path}", f"run_dir={tmp_path}/run", *words)


def test_a_stored_run_cannot_change_how_it_holds_out(tmp_path):
    run = shutil.copytree(STORED / "format_1_0f6f891_dual", tmp_path / "run")
    assert "data.hold_out cannot change" in refusal("train", f"resume={run}", "data.hold_out=scenes")


def test_workers_need_a_dataset(tmp_path):
    run = shutil.copytree(STORED / "format_1_0f6f891_dual", tmp_path / "run")
    assert "workers load only data.dataset" in refusal("train", f"resume={run}", "data.workers=2")
    assert "data.workers is -1" in refusal("train", f"resume={run}", "data.workers=-1")


def defaults_of(model, prefix=""):
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from defaults_of(field.annotation, f"{prefix}{name}.")
        elif not field.is_required():
            yield f"{prefix}{name}", field.default


def test_every_default_in_the_schema_is_the_one_in_train_yaml():
    written = OmegaConf.to_container(OmegaConf.load(CONF_DIR / "train.yaml"))
    from_groups = {"degenerator", "noise", "critic", "degradation", "losses"}
    defaults = {key: value for key, value in defaults_of(Settings) if key not in from_groups}
    assert defaults.pop("format_version") == 1
    assert defaults == {key: leaves(written)[key] for key in defaults}
    # A network that train.yaml does not list is optimised as the degenerator is.
    assert OptimSettings().model_dump(exclude_none=True) == written["optim"]["degenerator"]
