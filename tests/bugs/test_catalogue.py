import json
import re
import subprocess
import sys

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from cycletrain import Doctor
from cycletrain.bugs import catalogue, find
from cycletrain.doctor.findings import KINDS
from tests.support import COMMAND, refusal, succeed

pytestmark = pytest.mark.filterwarnings("ignore")

FOUNDING = ["burn-2077", "mxnet-15120", "pytorch-1569", "stable-dreamfusion-158", "taichi-8101"]
# What a broken version says when it gives no numbers.
LOUD = {
    "burn-2077": "backward through the graph a second time",
    "compiled-retained-graph": "donated buffers",
    "non-finite-loss-term": "not finite",
    "pytorch-1569": "AttributeError",
    "stale-weights": "modified by an inplace operation",
}


def outcome(name):
    return json.loads(succeed("bugs", name, "--json").out)


def test_the_list_has_the_founding_reports_and_every_kind():
    rows = json.loads(succeed("bugs", "--json").out)
    assert all(list(row) == ["name", "kind", "summary"] for row in rows)
    assert [row["name"] for row in rows[:5]] == FOUNDING
    assert {row["kind"] for row in rows} == {*KINDS, "compiled-retained-graph"}
    assert all(row["summary"] in succeed("bugs").out for row in rows)


def test_listing_needs_no_torch():
    code = (
        "import sys; from cycletrain.cli.main import main; main(['bugs']); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.parametrize("name", [bug.name for bug in catalogue()])
def test_the_fix_gives_the_true_answer_and_the_bug_does_not(name):
    found = outcome(name)
    assert any(found["true"])
    assert found["fixed"] == pytest.approx(found["true"], rel=1e-5, abs=1e-8)
    if name in LOUD:
        assert LOUD[name] in found["broken"]
    else:
        assert len(found["broken"]) == len(found["true"])
        assert found["broken"] != pytest.approx(found["true"], rel=1e-2)


@pytest.mark.parametrize("kind", KINDS[KINDS.index("unused-loss") : -1])
def test_the_doctor_names_the_broken_version_alone(kind):
    module = find(kind).load()
    for version, expected in ((module.broken, [kind]), (module.fixed, [])):
        with Doctor(quiet=True) as doctor:
            version()
        assert [found.kind for found in doctor.findings] == expected


@pytest.mark.gpu
def test_bugs_run_on_the_gpu():
    assert {bug.load().DEVICE for bug in catalogue()} == {"cuda"}


def test_the_founding_reports_have_their_own_numbers():
    taichi = outcome("taichi-8101")
    assert taichi["true"][:6] == pytest.approx([-0.5774] * 6, abs=1e-4)
    assert taichi["broken"][:12] == pytest.approx([-1.1547] * 6 + [0] * 6, abs=1e-4)
    assert taichi["broken"][12:] != pytest.approx(taichi["true"][12:])

    injected = outcome("stable-dreamfusion-158")
    ratios = [true / broken for true, broken in zip(injected["true"], injected["broken"], strict=True)]
    assert ratios == pytest.approx([65536] * 3 + [1] * 2)

    log = outcome("mxnet-15120")
    assert log["broken"][3:] == [0, 0, 0]


def test_a_head_gradient_of_one_hides_the_second_derivative_of_log():
    module = find("mxnet-15120").load()
    (x,) = module.example_inputs()
    assert gradgradcheck(module.Broken.apply, x, torch.ones_like(x))
    assert not gradgradcheck(module.Broken.apply, x, torch.full_like(x, 0.5), raise_exception=False)


@pytest.mark.parametrize("convolve", [torch.conv2d, torch.conv_transpose2d])
def test_pytorchs_convolutions_have_been_mended(convolve):
    inputs = [torch.randn(2, 2, side, side, dtype=torch.float64, requires_grad=True) for side in (4, 3)]
    assert gradcheck(convolve, inputs)
    assert gradgradcheck(convolve, inputs)


@pytest.mark.parametrize("bug", catalogue(), ids=lambda bug: bug.name)
def test_each_source_stands_alone_and_cites_its_report(bug):
    source = succeed("bugs", bug.name, "--source").out
    imported = set(re.findall(r"^(?:import|from) (\w+)", source, re.M))
    assert imported - sys.stdlib_module_names == {"torch"}
    assert bug.report.startswith("https://")
    assert bug.report in source


@pytest.mark.slow
def test_a_printed_source_runs(tmp_path):
    script = tmp_path / "report.py"
    script.write_bytes(subprocess.check_output([*COMMAND, "bugs", "burn-2077", "--source"]))
    lines = subprocess.check_output([sys.executable, script], text=True).splitlines()
    assert [line.partition(":")[0] for line in lines] == ["true", "broken", "fixed"]
    assert LOUD["burn-2077"] in lines[1]


def test_the_table_marks_the_wrong_numbers():
    shown = succeed("bugs", "backward-ignores-head-grad").out
    assert shown.count("broken is wrong") == 3
    assert "fixed is wrong" not in shown
    assert "stable-dreamfusion/issues/158" in shown


def test_refusals():
    assert "taichi-8101" in refusal("bugs", "taichi-801")
    assert "needs the name" in refusal("bugs", "--source")
    assert "one of them" in refusal("bugs", "stale-grad", "--source", "--json")
