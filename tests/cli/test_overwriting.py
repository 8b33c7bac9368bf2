"""No command replaces a file that cycletrain did not write, unless it is told to."""

import shutil

import pytest
from PIL import Image

from cycletrain import Model
from tests.support import NARROW, cycletrain, refusal, snapshot, succeed, train

RESIZE = "upscale bicubic {photos}/camera.png {out} --scale 2"
COMMANDS = {
    **{f"large.{suffix}": RESIZE for suffix in ("png", "jpg", "tif", "webp", "bmp")},
    "small.png": "downscale {run} {photos}/camera.png {out}",
    "mine.safetensors": "export {run} {out}",
    "mine.onnx": "export {run} {out}",
    "sheet.png": "inspect {photos} --output {out}",
    "camera.html": "calibrate {photos} {small} --output {out}",
    "runs.html": "compare {run} --output {out}",
    "runs.json": "compare {run} --json {out}",
    "runs.csv": "compare {run} --csv {out}",
    "findings.json": "doctor --json {out} {script}",
}


@pytest.fixture(scope="module")
def given(tmp_path_factory, photos):
    folder = tmp_path_factory.mktemp("given")
    succeed("downscale", "bicubic", photos, folder / "small", "--scale", 2)
    (folder / "script.py").write_text(succeed("bugs", "stale-autocast-cache", "--source").out)
    first = train(folder / "first", photos, *NARROW, "scale=2")
    run = train(folder / "run", photos, f"init_from={first}")
    return {"photos": photos, "small": folder / "small", "run": run, "script": folder / "script.py"}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_strangers_file_needs_overwrite_and_an_earlier_result_does_not(tmp_path, monkeypatch, given, name):
    monkeypatch.chdir(tmp_path)
    output = tmp_path / name
    if output.suffix in Image.registered_extensions():
        Image.new("RGB", (8, 8)).save(output)
    else:
        output.write_text('{\n  "findings": ["the user\'s own"]\n}\n')
    command, *words = COMMANDS[name].format(out=output, **given).split()
    before = snapshot(tmp_path)
    assert "add --overwrite" in refusal(command, *words)
    assert snapshot(tmp_path) == before

    assert cycletrain(command, "--overwrite", *words).status < 2
    assert output.read_bytes() != before[output]
    assert cycletrain(command, *words).status < 2


@pytest.mark.parametrize("target", ["originals", "originals/small/inside"])
def test_a_folder_with_one_original_in_the_way_gets_no_result(tmp_path, given, target):
    small = shutil.copytree(given["small"], tmp_path / "originals/small")
    (tmp_path / target).mkdir(exist_ok=True)
    shutil.copy(given["photos"] / "coffee.png", tmp_path / target)
    before, model = snapshot(tmp_path), Model("bicubic", scale=2)
    with pytest.raises(ValueError, match="coffee.png exists, and cycletrain did not write it"):
        model.upscale_files(small, tmp_path / target)
    assert snapshot(tmp_path) == before
    assert model.upscale_files(small, tmp_path / target, overwrite=True) == []
    assert len(list((tmp_path / target).glob("*.png"))) == 4


@pytest.mark.parametrize("name", ["large.png", "large.jpg", "large.webp", "large.bmp"])
def test_a_result_that_the_user_has_edited_is_theirs(tmp_path, given, name):
    words = RESIZE.format(out=tmp_path / name, **given).split()
    succeed(*words)
    Image.open(tmp_path / name).rotate(3).save(tmp_path / name)
    assert "did not write it" in refusal(*words)


@pytest.mark.parametrize(
    "command",
    [
        "export {run}/best {run}/generator.safetensors",
        "export {run} {run}/initial/generator.safetensors",
        "upscale {run} {small}/camera.png {run}/kernel.png",
        "compare {run} --output {run}/report.html",
        "doctor --json {run}/summary.json {script}",
    ],
)
def test_a_runs_own_files_stay_even_with_overwrite(given, command):
    name, *words = command.format(**given).split()
    before = snapshot(given["run"])
    assert "belongs to a run" in refusal(name, "--overwrite", *words)
    assert snapshot(given["run"]) == before
