"""Running a script under the doctor, and without it, in this process."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

from cycletrain.doctor.script import examine

SCRIPTS = Path(__file__).parent / "scripts"


def diagnose(script, *arguments, steps=20):
    """The report, and what the script printed."""
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(io.StringIO()):
        report, _ = examine(script, arguments, steps, ())
    assert not [note for note in report.notes if "could not" in note]
    return report, out.getvalue()


def run_alone(script, *arguments):
    out = io.StringIO()
    with contextlib.redirect_stdout(out), patch.object(sys, "argv", [str(script), *arguments]):
        runpy.run_path(str(script), run_name="__main__")
    return out.getvalue()


def marked_fault(script):
    """The kind in the script's `# fault:` comments, and their lines, at which a finding may fairly point."""
    lines = enumerate(script.read_text().splitlines(), 1)
    marks = {number: found[1] for number, line in lines if (found := re.search(r"# fault: (\S+)", line))}
    (kind,) = set(marks.values())
    return kind, set(marks)
