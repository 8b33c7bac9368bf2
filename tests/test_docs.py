"""The examples in the README and docs work, and the docs list every key."""

import re
import shlex
import shutil
import sys

import hydra
import pytest

from cycletrain.config.defaults import CONF_DIR, default_config
from cycletrain.config.keys import leaves
from tests.support import ROOT, TINY, succeed

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def shortened(words):
    """The same command, with a thousandth of its steps."""
    if words[0] != "train":
        return words
    words = [re.sub(r"^steps=(\d+)000$", r"steps=\1", word) for word in words]
    if any(word.startswith("resume=") for word in words):
        return words
    return [words[0], "steps=2", *TINY, *words[1:]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_examples_run(tmp_path, monkeypatch, photos):
    """Blocks marked `text` are usage lines or long measurements. A comment can name a file to write."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("photos", "test_photos"):
        shutil.copytree(photos, name)
    ran = 0
    for page in PAGES:
        for language, code in re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text(), re.M | re.S):
            if named := re.search(r"^# (\S+\.(?:py|yaml))$", code, re.M):
                (tmp_path / named[1]).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / named[1]).write_text(code)
            elif language == "python":
                exec(code, {"__name__": "example"})
            else:
                for program, *words in map(shlex.split, code.splitlines()):
                    if program != "scripts/test":
                        assert program in ("cycletrain", "scripts/cycletrain")
                        succeed(*shortened(words))
                        ran += 1
    assert ran > 10


def test_every_key_is_documented():
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        keys = [key for key in leaves(default_config()) if not key.endswith(("_target_", "_partial_"))]
    text = (ROOT / "docs/configuration.md").read_text()
    for key in keys:
        if not key.startswith(("losses.", "generator.", "degenerator.")):
            assert f"`{re.sub(r'(de)?generator', '<network>', key)}`" in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w/.]+)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.+)", (page.parent / target).read_text(errors="replace"), re.M)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
