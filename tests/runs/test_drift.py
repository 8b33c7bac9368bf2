"""Each recipe's loss curve, against the one stored when it was last changed on purpose.

To store them again, run this file with STORE_CURVES=1, and say why in the commit.
"""

import json
import os

import pytest
import torch

from tests.support import ROOT, metrics, train

STORED = ROOT / "tests/runs/stored/curves"


@pytest.mark.skipif(torch.cuda.is_available(), reason="the curves are a CPU's")
@pytest.mark.parametrize("recipe", sorted(path.stem for path in ROOT.glob("conf/recipe/*.yaml")))
@pytest.mark.slow
def test_the_loss_curves_have_not_drifted(tmp_path, recipe):
    words = [f"recipe={recipe}", "steps=12", "log_every=1", "generator.width=8", "generator.depth=1"]
    words += [] if recipe in ("cycle", "round_trip", "cyclegan") else ["color=luma"]
    rows = metrics(train(tmp_path, "null", *words))
    curves = {key: [float(f"{row[key]:.6g}") for row in rows] for key in rows[0] if key.endswith("/loss")}
    if os.environ.get("STORE_CURVES"):
        (STORED / f"{recipe}.json").write_text(json.dumps(curves).replace('], "', '],\n "') + "\n")
    stored = json.loads((STORED / f"{recipe}.json").read_text())
    # A loss that passes through 0 has no digits of its own there, and processors round differently.
    assert curves == {
        key: pytest.approx(each, rel=1e-3, abs=2e-3 * max(each)) for key, each in stored.items()
    }
