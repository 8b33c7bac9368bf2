"""Running an unmodified script under the doctor."""

import runpy
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from cycletrain.doctor.context import Doctor
from cycletrain.doctor.report import Report
from cycletrain.doctor.watcher import Enough

_OURS = Path(__file__).parent


class StoppingDoctor(Doctor):
    _stops = True


def examine(script: Path, arguments: Sequence[str], steps: int, ignore: Iterable[str]) -> tuple[Report, bool]:
    """Returns the report, and whether the script failed."""
    doctor = StoppingDoctor(steps, ignore=ignore, quiet=True)
    crashed = watch(doctor, lambda: run_script(script, arguments))
    return doctor.report, crashed


def run_script(script: Path, arguments: Sequence[str]) -> None:
    """As `python script` would."""
    argv, path = sys.argv, list(sys.path)
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script.absolute()), run_name="__main__")
    finally:
        sys.argv, sys.path[:] = argv, path


def watch(doctor: Doctor, work: Callable[[], object]) -> bool:
    """Returns whether the work failed."""
    try:
        with doctor:
            work()
    except Enough:
        pass
    except SystemExit as exit:
        if isinstance(exit.code, str):
            print(exit.code, file=sys.stderr)
        return bool(exit.code)
    except BaseException as error:
        _print_traceback(error)
        return True
    return False


def _print_traceback(error: BaseException) -> None:
    """Without the doctor's own frames."""
    shown = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = shown
    while part is not None:
        part.stack[:] = [
            frame
            for frame in part.stack
            if not Path(frame.filename).is_relative_to(_OURS) and "runpy" not in Path(frame.filename).name
        ]
        part = part.__cause__ or part.__context__
    sys.stdout.flush()
    print("".join(shown.format()), end="", file=sys.stderr, flush=True)
