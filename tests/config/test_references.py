"""A stored config keeps `${oc.env:...}` and `${run_dir}` as written, and runs no stranger's code."""

import shutil
import zipfile
from datetime import datetime

import pytest
import yaml

from tests.config import users_code
from tests.gpu.support import LEAN
from tests.support import (
    TINY,
    assert_same_weights,
    refusal,
    saved_config,
    snapshot,
    succeed,
    tiny,
    train,
    wandb_history,
)

HOME = "tests.config.users_code"
SECRET, PIN = "hunter2secret", "73915824"
EXPERIMENT = """# @package _global_
key: ${oc.env:TOKEN}
pin: ${oc.env:PIN}
login: {user: me, password: "${oc.env:TOKEN}"}
steps: ${oc.decode:${oc.env:STEPS}}
generator: {_target_: HOME.Licensed, token: "${key}"}
recipe: {_target_: HOME.Remembers, token: "${key}"}
callbacks:
  notify:
    _target_: HOME.Notify
    plain: ${oc.env:TOKEN}
    url: https://example.invalid/${key}/x${scale}
    listed: [first, "${oc.env:TOKEN,none}"]
    decoded: ${oc.decode:${pin}}
    decoded_list: ${oc.decode:"[${oc.env:PIN},1]"}
    fallback: ${oc.env:UNSET_IN_THE_TEST,${key}}
    login: ${login}
    sibling: ${.plain}
loggers:
  csv: {_target_: lightning.pytorch.loggers.CSVLogger, save_dir: "${run_dir}"}
""".replace("HOME", HOME)
ARGUMENTS = {
    "plain": SECRET,
    "url": f"https://example.invalid/{SECRET}/x2",
    "listed": ["first", SECRET],
    "decoded": int(PIN),
    "decoded_list": [int(PIN), 1],
    "fallback": SECRET,
    "login": {"user": "me", "password": SECRET},
    "sibling": SECRET,
}
MARKS = f"+callbacks.marks={{_target_:{HOME}.Marks,folder:'${{run_dir}}/marks'}}"


def contents(folder):
    for path, content in snapshot(folder).items():
        yield path, content
        if path.suffix == ".ckpt":
            with zipfile.ZipFile(path) as archive:
                yield from ((path, archive.read(name)) for name in archive.namelist())


def test_no_file_holds_a_variables_value_and_the_run_resumes(tmp_path, photos, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"TOKEN": SECRET, "PIN": PIN, "STEPS": "2"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text(EXPERIMENT)
    words = ("--config-dir=conf", "experiment=mine", f"data.hr={photos}", *TINY, *LEAN, "run_dir=run")
    said = succeed("train", *words, "wandb.mode=offline", "wandb.log_model=true").err
    assert users_code.GIVEN[-1] == ARGUMENTS

    monkeypatch.delenv("STEPS")  # A number of ours is no secret, and the run depends on it.
    users_code.GIVEN.clear()
    said += succeed("train", "resume=run", "trust=true", "steps=3").err
    assert users_code.GIVEN[-1] == ARGUMENTS
    said += succeed("train", "resume=run", "trust=true", "--cfg=job").out
    succeed("export", "run/last.ckpt", "mine.safetensors", "--trust")
    assert users_code.GIVEN[-1] == {"token": SECRET}

    monkeypatch.delenv("TOKEN")
    succeed("compare", "run", "--json=runs.json")
    assert "'TOKEN' not found" in refusal("train", "resume=run", "trust=true", "steps=4")
    assert [
        path for path, data in contents(tmp_path) if SECRET.encode() in data or PIN.encode() in data
    ] == []
    assert SECRET not in said
    assert saved_config(tmp_path / "run")["callbacks"]["notify"]["url"].endswith("/${oc.env:TOKEN}/x2")
    assert "${oc.env:TOKEN}" in (tmp_path / "run/report.html").read_text()


def test_a_path_from_a_variable_follows_it_and_needs_no_trust(tmp_path, photos, monkeypatch):
    monkeypatch.setenv("PHOTOS", str(photos))
    run = train(tmp_path / "run", "${oc.env:PHOTOS}", *LEAN)
    assert saved_config(run)["data"]["hr"] == "${oc.env:PHOTOS}"
    monkeypatch.setenv("PHOTOS", str(shutil.copytree(photos, tmp_path / "moved")))
    succeed("train", f"resume={run}", "steps=5")
    monkeypatch.delenv("PHOTOS")
    succeed("train", f"resume={run}", "steps=6", f"data.hr={photos}")


def marks(run):
    return sorted(path.name for path in run.glob("marks/*"))


@pytest.mark.parametrize("stored_as", ["${run_dir}/ck", "{first}/ck", "first/ck"])
def test_a_run_that_continues_elsewhere_leaves_the_first_alone(tmp_path, photos, monkeypatch, stored_as):
    """Earlier releases stored the path, as far as the user had typed it."""
    monkeypatch.chdir(tmp_path)
    saving = "_target_:lightning.pytorch.callbacks.ModelCheckpoint,monitor:val/ssim,mode:max"
    first = train(
        tmp_path / "first", photos, *LEAN, f"+callbacks.save={{{saving},dirpath:'${{run_dir}}/ck'}}"
    )
    config = saved_config(first)
    config["callbacks"]["save"]["dirpath"] = stored_as.replace("{first}", str(first))
    (first / "config.yaml").write_text(yaml.safe_dump(config))
    before = snapshot(first)
    succeed("train", "resume=first", "trust=true", "steps=12", "run_dir=second")
    succeed("train", "--config-dir=first", "--config-name=config", "trust=true", "run_dir=again")
    assert snapshot(first) == before
    assert [len(list(tmp_path.glob(f"{name}/ck/*.ckpt"))) for name in ("first", "second", "again")] == [
        1,
        1,
        1,
    ]


def test_run_dir_is_the_jobs_folder_and_follows_a_move(tmp_path, photos):
    succeed(*tiny(tmp_path / "sweep", photos, "-m", *LEAN, MARKS, "steps=2,3"))
    assert [marks(tmp_path / "sweep" / job) for job in ("0", "1", ".")] == [["2"], ["3"], []]
    moved = (tmp_path / "sweep/0").rename(tmp_path / "moved")
    succeed("train", f"resume={moved}", "trust=true", "steps=4")
    assert (marks(moved), (tmp_path / "sweep/0").exists()) == (["2", "4"], False)


def test_run_dir_is_the_free_name_that_a_run_was_given(tmp_path, photos, monkeypatch):
    monkeypatch.chdir(tmp_path)
    now = datetime.now().timestamp()
    for second in range(60):
        (tmp_path / "runs" / f"{datetime.fromtimestamp(now + second):%Y-%m-%d_%H-%M-%S}").mkdir(parents=True)
    succeed("train", f"data.hr={photos}", *TINY, *LEAN, MARKS, "steps=1")
    (mark,) = tmp_path.glob("runs/*/marks")
    assert mark.with_name("config.yaml").exists()


@pytest.fixture(scope="module")
def theirs(tmp_path_factory, photos):
    return train(tmp_path_factory.mktemp("theirs"), photos, *LEAN)


MAKES_A_FOLDER = {"_target_": "os.mkdir", "_args_": ["marker"]}


@pytest.mark.parametrize("flags", [[], ["-m"], ["--cfg=job", "--resolve"]])
@pytest.mark.parametrize(
    "edit",
    [
        {"callbacks": {"x": MAKES_A_FOLDER}},
        {"callbacks": {"x": MAKES_A_FOLDER}, "trust": True},
        {"callbacks": {"x": MAKES_A_FOLDER}, "format_version": ...},
        {"hydra": {"callbacks": {"x": MAKES_A_FOLDER}}},
        {"defaults": ["other"]},
        {"wandb": {"mode": "disabled", "project": "x", "notes": "${oc.env:PATH}"}},
    ],
)
def test_a_stored_config_needs_trust_however_it_is_opened(tmp_path, theirs, monkeypatch, edit, flags):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(theirs, tmp_path / "theirs")
    config = {key: value for key, value in (saved_config(run) | edit).items() if value is not ...}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert "add trust=true" in refusal(
        "train", f"--config-dir={run}", "-cn", "config", "run_dir=mine", *flags
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["theirs"]


def test_a_stored_config_that_was_copied_out_needs_trust_too(tmp_path, theirs):
    (tmp_path / "experiment").mkdir()
    config = saved_config(theirs) | {"callbacks": {"x": {"_target_": f"{HOME}.Notify", "ran": True}}}
    (tmp_path / "experiment/copied.yaml").write_text("# @package _global_\n" + yaml.safe_dump(config))
    words = ("train", f"--config-dir={tmp_path}", "experiment=copied", "recipe=supervised")
    assert f"names '{HOME}.Notify'" in refusal(*words, f"run_dir={tmp_path / 'run'}")
    succeed(*words, f"run_dir={tmp_path / 'run'}", "trust=true")
    assert users_code.GIVEN[-1] == {"ran": True}


def test_a_run_of_our_own_classes_is_repeated_without_trust(tmp_path, theirs):
    succeed("train", f"--config-dir={theirs}", "--config-name=config", f"run_dir={tmp_path}")
    assert_same_weights(tmp_path, theirs)


@pytest.mark.parametrize(
    ("words", "pictures"),
    [
        ([], True),
        (["wandb.log_images=false"], False),
        (["data.hr={photos}"], False),
        (["data.val_hr={photos}"], False),
        (["data.hr={photos}", "wandb.log_images=true"], True),
    ],
)
def test_wandb_gets_no_picture_of_the_users_unless_asked(tmp_path, photos, words, pictures):
    words = [word.format(photos=photos) for word in words]
    succeed(
        "train", f"run_dir={tmp_path}", *TINY, "generator.width=8", "steps=1", "wandb.mode=offline", *words
    )
    assert "val/psnr" in wandb_history(tmp_path)[-1]
    assert bool(list(tmp_path.glob("wandb/**/*.png"))) == pictures
    named = any(b"chelsea" in data or b"coffee" in data for data in snapshot(tmp_path / "wandb").values())
    assert named == pictures
