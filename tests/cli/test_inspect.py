import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from cycletrain.data import survey
from tests.data.test_layouts import put, scenes
from tests.support import cycletrain, refusal, succeed


@pytest.fixture(autouse=True)
def pairs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put("hr/a{}_x4.png", scenes())
    put("lr/a{}_x1.png", scenes(4))


def test_a_sound_set(tmp_path):
    shown = " ".join(succeed("inspect", "hr", "lr").out.split())
    assert "Pairs: 3, at x4 Pairing: *_x4 with *_x1, such as hr/a0_x4.png with lr/a0_x1.png" in shown
    assert "96x96" in shown and "6 files of 8-bit RGB" in shown and "No duplicates or mismatches" in shown
    sheet = np.asarray(Image.open("contact-sheet.png"), float)
    for column, scene in enumerate(scenes()):
        for top in (22, 208):
            cell = sheet[top : top + 180, 6 + 186 * column :][:, :180]
            assert cell.mean((0, 1)) == pytest.approx(scene.mean((0, 1)), abs=1.5)


def test_everything_that_is_wrong_is_listed_at_once(tmp_path):
    put("hr/b{}_x4.png", [scenes()[0], scenes()[1][::-1], scenes()[2], scenes()[2][:, ::-1]])
    put("lr/b{}_x1.png", scenes(4))
    (tmp_path / "lr/b2_x1.png").write_bytes((tmp_path / "lr/b2_x1.png").read_bytes()[:300])
    (tmp_path / "hr/notes.txt").touch()
    put("val/{}.png", scenes()[1:2])
    outcome = cycletrain("inspect", "hr", "lr", "--val-hr", "val", "--json", "--output", "out/sheet.png")
    found = json.loads(outcome.out)
    assert outcome.status == 1 and (tmp_path / "out/sheet.png").exists()
    assert found["duplicates"] == [["hr/a0_x4.png", "hr/b0_x4.png"]]
    assert found["mismatches"] == [["hr/b1_x4.png", "lr/b1_x1.png"]]
    assert found["leaks"] == [["val/0.png", "hr/a1_x4.png"]]
    assert [each["names"] for each in found["left_out"]] == [["notes.txt"]]
    assert [each.split()[0] for each in found["problems"]] == ["hr/b3_x4.png", "lr/b2_x1.png"]


def test_the_sheet_never_joins_the_images_or_replaces_a_users_file(tmp_path, monkeypatch):
    assert "among the images" in refusal("inspect", "hr", "--output", "hr/sheet.png")
    Image.fromarray(scenes()[0]).save("contact-sheet.png")
    assert "did not write it" in refusal("inspect", "hr")
    assert "does not exist" in refusal("inspect", "nowhere")
    monkeypatch.chdir("hr")
    succeed("inspect", ".")
    assert len(list((tmp_path / "hr").iterdir())) == 3


def test_a_second_look_decodes_only_what_has_changed(monkeypatch):
    read, decoded = survey.read_decoded, []
    monkeypatch.setattr(survey, "_LEAST_PIXELS_TO_REMEMBER", 0)
    monkeypatch.setattr(survey, "read_decoded", lambda file: decoded.append(file.name) or read(file))
    words = "inspect", "hr", "--cache-dir", "cache", "--json"
    assert succeed(*words).out == succeed(*words).out and len(decoded) == 3
    put("hr/a{}_x4.png", scenes()[1:2])
    assert json.loads(cycletrain(*words).out)["duplicates"] and decoded[3:] == ["a0_x4.png"]


def test_it_needs_no_torch():
    code = "import sys; from cycletrain.cli.main import main\n"
    code += "sys.exit(main(['inspect', 'hr', 'lr']) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
