"""What real wandb records, offline."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import wandb
import yaml
from wandb import wandb_agent

from tests.support import (
    ROOT,
    TINY,
    finish,
    launch,
    metrics,
    refusal,
    saved_config,
    succeed,
    summary,
    tiny,
    train,
    wandb_history,
    wandb_records,
    wandb_runs,
)

OFFLINE = ("wandb.mode=offline", "recipe=supervised", "gradients_every=null")


def identity(run):
    return (
        run.run_id,
        run.project,
        run.entity,
        run.display_name,
        run.run_group,
        list(run.tags),
        run.notes,
        run.sweep_id,
    )


def logged_config(run):
    return {item.key: json.loads(item.value_json) for item in run.config.update}


@pytest.fixture
def variables(monkeypatch):
    """wandb reads them once in a process, so it is started afresh."""

    def use(**values):
        wandb.teardown()
        monkeypatch.undo()
        for name, value in values.items():
            monkeypatch.setenv(f"WANDB_{name}", str(value))

    yield use
    use()


def test_keys_beat_variables_and_the_config_has_what_was_used(tmp_path, photos, variables):
    variables(PROJECT="theirs", NAME="theirs", TAGS="theirs", ENTITY="theirs")
    keys = ["project=p", "entity=e", "name=007", "group=g, h", "tags=[a,1]", "notes=été (x=1)"]
    (run,) = wandb_runs(train(tmp_path, photos, *OFFLINE, *(f"wandb.{key}" for key in keys)))
    assert identity(run)[1:] == ("p", "e", "007", "g, h", ["a", "1"], "été (x=1)", "")
    assert logged_config(run)["precision"] == summary(tmp_path)["precision"] != "auto"
    assert logged_config(run)["choices"].items() >= {"recipe": "supervised", "generator": "small"}.items()


def test_variables_apply_and_a_resume_without_them_or_under_others_is_the_same_run(
    tmp_path, photos, variables
):
    given = {"RUN_ID": "my-id", "PROJECT": "p", "ENTITY": "e", "NAME": "n", "RUN_GROUP": "g", "TAGS": "a,b"}
    variables(**given, NOTES="x", SWEEP_ID="s", DIR=tmp_path / "logs")
    run = train(tmp_path / "run", photos, *OFFLINE)
    assert "the agent's sweep is in p" in refusal(*tiny(tmp_path / "other", photos, "wandb.project=q"))
    variables()
    succeed("train", f"resume={run}", "steps=5")
    variables(RUN_ID="other", PROJECT="q", SWEEP_ID="t")
    assert "WANDB_RUN_ID has no effect" in succeed("train", f"resume={run}", "steps=6").err
    runs = wandb_runs(tmp_path / "logs")
    assert list(map(identity, runs)) == 3 * [("my-id", "p", "e", "n", "g", ["a", "b"], "x", "s")]
    assert logged_config(runs[2])["choices"]["recipe"] == "supervised"
    assert [row["_step"] for row in wandb_history(tmp_path / "logs")] == [1, 4, 5, 6]
    assert not (run / "wandb").exists()


def test_a_sweeps_jobs_are_named_by_their_keys_and_never_share_a_run(tmp_path, photos, variables):
    variables(RUN_ID="one")
    succeed(*tiny(tmp_path / "grid", photos, *OFFLINE, "-m", "seed=1,2"))
    variables()
    succeed("train", f"resume={tmp_path / 'grid/1'}", "steps=5")
    found = [
        (run.run_id, run.display_name, run.run_group)
        for job in "01"
        for run in wandb_runs(tmp_path / "grid" / job)
    ]
    assert found == [("one-0", "seed=1", "grid"), *2 * [("one-1", "seed=2", "grid")]]


def test_a_run_from_before_wandb_json_keeps_its_id_and_repeats_no_row(tmp_path, photos):
    run = train(tmp_path, photos, *OFFLINE)
    (run / "wandb.json").unlink()
    succeed("train", f"resume={run}", "steps=5")
    first, second = wandb_runs(run)
    assert identity(first) == identity(second)
    assert [row["_step"] for row in wandb_history(run)] == [1, 4, 5]


@pytest.mark.slow
def test_rows_that_a_kill_lost_are_logged_on_resume(tmp_path, photos):
    fate = "+losses.generator.own.loss={_target_:tests.plugins.Fate,fate:kill}"
    words = tiny(tmp_path, photos, *OFFLINE, fate, "log_every=1", "checkpoint_every=2")
    assert finish(launch(*words, KILL="1")).status == -9
    succeed("train", f"resume={tmp_path}", "trust=true")
    logged = {row["_step"]: row["train/generator/loss"] for row in wandb_history(tmp_path)}
    assert logged == {row["step"]: row["train/generator/loss"] for row in metrics(tmp_path)}
    assert len(logged) == 4


@pytest.mark.parametrize(
    ("log_model", "versions"),
    [("true", [(0, ["best"]), (4, ["latest"])]), ("all", [(0, ["best"]), (2, ["latest"]), (4, ["latest"])])],
)
def test_the_model_is_an_artifact_that_opens(tmp_path, photos, log_model, versions):
    start = train(tmp_path / "start", photos, "recipe=supervised")
    words = (f"init_from={start}", "optim.generator.learning_rate=0.5", "checkpoint_every=2")
    run = train(tmp_path / "run", photos, *OFFLINE, *words, f"wandb.log_model={log_model}")
    artifacts = [record.artifact for record in wandb_records(run) if record.HasField("artifact")]
    found = [
        (json.loads(each.metadata)["steps"], sorted(set(each.aliases) - {"latest"}) or ["latest"])
        for each in artifacts
    ]
    assert found == versions
    assert {(each.type, each.name) for each in artifacts} == {("model", f"model-{wandb_runs(run)[0].run_id}")}
    (tmp_path / "got").mkdir()
    for entry in artifacts[0].manifest.contents:
        shutil.copy(entry.local_path, tmp_path / "got" / entry.path)
    scores = [
        json.loads(succeed("evaluate", each, photos, "--json").out) for each in (tmp_path / "got", start)
    ]
    assert scores[0]["psnr"] == scores[1]["psnr"]


@pytest.mark.parametrize(
    "form",
    [
        "args",
        "args_no_hyphens",
        "args_no_equals",
        "args_no_boolean_flags",
        "args_json",
        "args_append_hydra",
        "args_override_hydra",
    ],
)
@pytest.mark.slow
def test_every_form_of_an_agents_arguments(tmp_path, photos, form):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    values = {"seed": 1, "max_norm": None, "data.invert": True, "recipe": "supervised", "degradation": None}
    values |= {"optim": {"generator": {"learning_rate": 1e-05}}, "data.zooms": [1, 0.75], "data.lr": None}
    words = create_sweep_command_args({"args": {key: {"value": value} for key, value in values.items()}})[
        form
    ]
    config = saved_config(train(tmp_path, photos, "steps=1", *words))
    assert (config["seed"], config["max_norm"], config["optim"]["generator"]["learning_rate"]) == (
        1,
        None,
        1e-5,
    )
    assert (config["data"]["invert"], config["data"]["zooms"], config["data"]["lr"]) == (
        True,
        [1, 0.75],
        None,
    )
    assert config["recipe"]["_target_"].endswith("Supervised")


@pytest.mark.slow
def test_wandbs_own_agent_runs_the_shipped_sweep_file(tmp_path, photos, monkeypatch):
    sweep = yaml.safe_load((ROOT / "docs/wandb-sweep.yaml").read_text())
    values = {key: each.get("min", each.get("values", [2])[-1]) for key, each in sweep["parameters"].items()}
    monkeypatch.chdir(tmp_path)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    given = {"WANDB_SWEEP_ID": "s", "WANDB_PROJECT": "p", "WANDB_MODE": "offline", "PATH": path}
    for name, value in (given | {"WANDB_RUN_ID": "", "WANDB_SWEEP_PARAM_PATH": ""}).items():
        monkeypatch.setenv(name, value)
    # Without its constructor, which asks the server.
    agent = object.__new__(wandb_agent.Agent)
    vars(agent).update(_sweep_command=[*sweep["command"], f"data.hr={photos}", *TINY[:3]], _run_processes={})
    vars(agent).update(_in_jupyter=False, _function=None, _forward_signals=False)
    agent._command_run(
        {
            "run_id": "r",
            "program": sweep["program"],
            "args": {key: {"value": value} for key, value in values.items()},
        }
    )
    assert agent._run_processes["r"].wait() == 0
    (folder,) = tmp_path.glob("runs/*")
    (run,) = wandb_runs(folder)
    assert (run.run_id, run.sweep_id, run.project) == ("r", "s", "p")
    assert saved_config(folder)["max_norm"] is None
    assert saved_config(folder)["optim"]["generator"]["learning_rate"] == 3e-4
    assert sweep["metric"]["name"] == saved_config(folder)["monitor"] in wandb_history(folder)[-1]
