"""The benchmark runs, and its contenders do the same work. No time is judged here."""

import importlib.util
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.processes import SERVER
from tests.support import ROOT, train

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("basicsr"), reason="needs the benchmark extra")


def test_every_contender_gets_a_row(monkeypatch, capsys):
    options = "--generators small --uncompiled small --rounds 1 --seconds 0.01 --batch-size 2"
    command = [str(ROOT / "scripts/benchmarks/speed.py"), *options.split(), "--matches"]
    table = subprocess.check_output([sys.executable, *command, "supervised"], text=True)
    # The other eight are forked, which spares each the imports.
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    import speed

    monkeypatch.setattr(speed, "multiprocessing", SimpleNamespace(get_context=lambda _: SERVER))
    monkeypatch.setattr(sys, "argv", [*command, "cycle", "doctor", "own"])
    speed.main()
    table += capsys.readouterr().out
    rows = [line.split(" | ") for line in table.splitlines() if line.startswith("| small")]
    assert len(rows) == 10
    assert {"BasicSR", "Convolutions alone", "Plain port, under the doctor"} < {row[1] for row in rows}
    assert all(float(row[2]) > 0 for row in rows)


def test_the_floor_has_exactly_the_convolutions_of_our_step(monkeypatch, tmp_path, photos):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    import contenders

    def shapes(seen):
        return sorted(
            str([function, *(getattr(each, "shape", each) for each in arguments[:2])])
            for function, arguments in seen.calls
        )

    job = contenders.Job("floor", "small", 4, compiled=False)
    with contenders._Convolutions() as floor:
        contenders._cycle_loop(job, *contenders._plain_networks(job), repeat_forward=False)()

    ours, step = contenders._Convolutions(), contenders.Cycle.training_step

    def counted(recipe, batch):
        ours.calls.clear()
        with ours:
            step(recipe, batch)

    monkeypatch.setattr(contenders.Cycle, "training_step", counted)
    train(tmp_path / "run", photos, "recipe=round_trip", "steps=2", "patch_size=32", "data.hr=null")
    assert shapes(ours) == shapes(floor) != []
