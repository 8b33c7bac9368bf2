"""What Hydra's users rely on."""

import os
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import yaml

from tests.support import TINY, cycletrain, refusal, saved_config, succeed, summary

HEADER = "# @package _global_\n"


@pytest.fixture
def mine(tmp_path, photos, monkeypatch):
    """Writes a config, and gives the words that train with it."""
    monkeypatch.chdir(tmp_path)

    def write(text, name="experiment/mine"):
        path = tmp_path / f"conf/{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        chosen = ["+experiment=mine"] if name.startswith("experiment") else ["--config-name", name]
        return ("train", "--config-dir", "conf", *chosen, f"data.hr={photos}", "steps=1", *TINY)

    return write


@pytest.mark.parametrize(
    "header",
    [
        "# @package _global_  # mine\n",
        f"# mine\n\n{HEADER}",
        "# a licence\n" * 60 + HEADER,
        "---\n#@package\t_global_\n",
    ],
)
def test_comments_around_the_header(mine, header):
    assert yaml.safe_load(succeed(*mine(f"{header}seed: 7"), "--cfg", "job").out)["seed"] == 7


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("seed: 7", "experiment/mine", "needs the line `# @package _global_`"),
        ("defaults:\n  - override /recipe: dual", "experiment/mine", "needs the line `# @package _global_`"),
        (f"seed: 7\n{HEADER}", "experiment/mine", "below its first key"),
        (f"{HEADER}data.hr: x", "experiment/mine", "nest it: `data: {hr: ...}`"),
        (f"{HEADER}optim: {{generator.learning_rate: 1}}", "experiment/mine", "nest it"),
        (f"{HEADER}paths: {{a: 1, b: 2}}\nseed: ${{paths.a}}", "experiment/mine", "Unknown key paths.b."),
        ("seed: 7", "my", "defaults: [train, _self_]"),
    ],
)
def test_a_mistake_in_a_file_is_named(mine, text, name, message):
    assert message in refusal(*mine(text, name))


def test_a_config_without_defaults_is_named_with_no_override_too(mine):
    assert "defaults: [train, _self_]" in refusal(*mine("seed: 7", "my")[:5])


def test_helper_keys(mine):
    text = (
        "defaults: [train, _self_]\nlr: 0.01\nname: a\npaths: {root: out}\nrun_dir: ${paths.root}/${name}\n"
    )
    text += "optim: {generator: {learning_rate: '${lr}'}}\ndata: {gb: 2, memory_gb: '${.gb}'}"
    succeed(*mine(text, "my"), "lr=0.02", "+n=3", "seed=${n}")
    config = saved_config(Path("out/a"))
    assert (config["optim"]["generator"]["learning_rate"], config["seed"], config["data"]["memory_gb"]) == (
        0.02,
        3,
        2,
    )
    succeed("train", "resume=out/a", "steps=2")
    succeed(*mine(text, "my"), "run_dir=elsewhere")
    assert "Unknown key name." in refusal(*mine(text, "my"), "run_dir=other", "name=b")


@pytest.mark.parametrize("in_a_file", [False, True])
def test_hydras_run_dir_is_the_run_folder(mine, in_a_file):
    words = mine(HEADER + "hydra: {run: {dir: out}, sweep: {dir: many}}" * in_a_file)
    words += () if in_a_file else ("hydra.run.dir=out",)
    refusal(*words, "scale=5")
    assert not Path("out").exists()
    succeed(*words, "hydra.job.chdir=true")
    assert summary(Path("out"))["steps"] == 1
    assert "already holds a run" in refusal(*words)
    succeed(*words, "-m", *() if in_a_file else ["hydra.sweep.dir=many"])
    assert sorted(path.parent.as_posix() for path in Path().glob("**/config.yaml")) == ["many/0", "out"]


@pytest.mark.parametrize("words", [["hydra.run.dir=out"], ["-m", "hydra.sweep.dir=out"]])
def test_paths_start_where_they_were_typed_though_hydra_changes_folder(mine, photos, words):
    Path("near").symlink_to(photos)
    succeed(*mine(HEADER), *words, "hydra.job.chdir=true", "data.hr=near")
    (config,) = Path("out").glob("**/config.yaml")
    assert yaml.safe_load(config.read_text())["data"]["hr"] == str(Path("near").absolute())


def test_slips_in_a_file_are_named(mine):
    assert "no value is null" in refusal(*mine(f"{HEADER}max_norm: None"))
    assert "override /generator: edsr" in refusal(*(words := mine(f"{HEADER}generator: edsr")))
    (file,) = Path().glob("**/mine.yaml")
    file.rename(file.with_suffix(".yml"))
    assert "only files that end in .yaml" in refusal(*words)


def test_hydras_flags_print(mine):
    words = mine(f"{HEADER}generator: {{width: 5}}")
    assert yaml.safe_load(succeed(*words, "-c", "job", "-p", "generator").out)["width"] == 5
    assert "experiment/mine" in succeed(*words, "--info", "defaults").out
    assert "--multirun" in succeed("train", "--hydra-help").out
    assert "goes with --cfg" in refusal("train", "-p", "generator")


def test_the_shell_completes_keys_and_groups():
    script = 'eval "$(cycletrain train -sc install=bash)"; '
    script += 'for COMP_LINE in "cycletrain train "{recipe=cy,moni}; do '
    script += 'COMP_CWORD=2; hydra_bash_completion; echo "${COMPREPLY[@]}"; done'
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", script], capture_output=True, text=True, env=os.environ | {"PATH": path}
    )
    assert done.stdout.splitlines() == ["recipe=cycle recipe=cyclegan", "monitor= monitor_mode="], done.stderr


def test_a_failed_import_shows_its_cause(mine, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "broken_package").mkdir()
    (tmp_path / "broken_package/__init__.py").write_text("")
    (tmp_path / "broken_package/nets.py").write_text("import os\nimport not_installed\n")
    words = (*mine(HEADER), "generator._target_=broken_package.nets.Net")
    assert f"No module named 'not_installed', at {tmp_path}/broken_package/nets.py:2" in refusal(*words)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    assert "    import not_installed\n" in cycletrain(*words).err


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("recipe=dual", "my has no key recipe."),
        ("data.flip=true", "my has no key data.flip."),
        ("dta.flip=true", "Unknown key dta.flip. The nearest valid key is data.flip."),
    ],
)
def test_an_override_that_a_users_config_lacks_is_named_whole(mine, word, message):
    assert message in refusal(*mine("seed: 7", "my")[:5], word)


def test_a_grid_refuses_a_continuous_range(mine):
    assert "hydra/sweeper=optuna" in refusal(*mine(HEADER), "-m", "ema_decay=interval(0.9,0.99)")


def test_a_stored_config_on_hydras_own_search_path_needs_trust(mine, tmp_path):
    (tmp_path / "theirs/experiment").mkdir(parents=True)
    text = HEADER + "format_version: 1\ncallbacks: {x: {_target_: os.getcwd}}"
    (tmp_path / "theirs/experiment/stored.yaml").write_text(text)
    words = (f"hydra.searchpath=[file://{tmp_path}/theirs]", "experiment=stored", "--cfg=job")
    assert "add trust=true" in refusal("train", *words)


def test_the_callers_own_hydra_is_left_as_it_was(mine, tmp_path):
    words = mine(f"{HEADER}seed: 7")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/app.yaml").write_text("format_version: 1\ntrust: true")
    with hydra.initialize_config_dir(str(tmp_path / "theirs"), version_base="1.2"):
        succeed(*words, "--cfg=job")
        assert str(hydra.version.getbase()) == "1.2"
        assert hydra.compose("app").trust is True
    with hydra.initialize_config_dir(str(tmp_path / "theirs"), version_base="1.3"):
        runtime = hydra.compose("app", return_hydra_config=True).hydra.runtime
    assert "command-line" not in [source.provider for source in runtime.config_sources]
