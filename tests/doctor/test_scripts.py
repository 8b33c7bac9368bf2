"""Whole training scripts. A buggy one is correct with --fixed; `ok_` and `unusual_` ones are correct."""

import json

import pytest

from cycletrain.doctor.findings import KINDS
from tests.doctor.support import SCRIPTS, diagnose, marked_fault, run_alone
from tests.support import SHARED

pytestmark = pytest.mark.filterwarnings("ignore")

OURS = sorted(SCRIPTS.glob("*.py"))
ALL = OURS + sorted(SHARED.glob("bugs/*.py"))
BUGGY = [script for script in ALL if not script.name.startswith(("ok_", "unusual_"))]


def each(scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.stem)


def expected(script):
    if script in OURS:
        return marked_fault(script)
    entry = json.loads((script.parent / "expected.json").read_text())[script.name]
    return entry["kind"], set(entry["lines"])


def test_our_scripts_have_every_kind():
    assert {marked_fault(script)[0] for script in BUGGY if script in OURS} == set(KINDS)


@each(BUGGY)
def test_a_bug_is_reported_once_with_its_kind_and_a_fair_line(script):
    kind, lines = expected(script)
    report, _ = diagnose(script)
    assert [found.kind for found in report.findings] == [kind], report
    assert report.findings[0].file == str(script)
    assert report.findings[0].line in lines, report


@each(BUGGY)
def test_a_fixed_script_is_clean(script):
    report, _ = diagnose(script, "--fixed")
    assert (report.findings, report.failure) == ([], None), report


@each([script for script in ALL if script.name.startswith("ok_")])
def test_a_correct_script_is_clean(script):
    report, _ = diagnose(script)
    assert (report.findings, report.failure) == ([], None), report


@each([script for script in ALL if script.name.startswith("unusual_")])
def test_an_unusual_script_gets_at_most_a_warning_that_says_when_it_is_fine(script):
    report, _ = diagnose(script)
    assert report.failure is None
    assert all(found.severity == "warning" and "fine if" in found.message for found in report.findings), (
        report
    )


@each(OURS)
def test_watching_changes_no_bit_of_the_result(script):
    report, printed = diagnose(script, steps=1000)
    if report.failure:
        with pytest.raises(RuntimeError):
            run_alone(script)
    else:
        assert "checksum" in printed
        assert printed == run_alone(script)
