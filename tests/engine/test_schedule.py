import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from cycletrain.engine.schedule import Schedule


@pytest.mark.parametrize(
    ("shape", "oracle"),
    [
        ("constant", lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1.0)),
        ("linear", lambda optimizer: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 40)),
        ("cosine", lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 40)),
        ("halving", lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [20, 30, 36, 38], 0.5)),
    ],
)
def test_shapes_match_torchs_schedulers(shape, oracle):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = oracle(optimizer)
    for step in range(40):
        assert Schedule(shape)(step, 40) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@given(st.sampled_from(["linear", "cosine", "halving"]), st.floats(0, 0.99), st.integers(1, 200))
def test_the_factor_rises_to_one_then_falls_and_no_step_is_wasted(shape, warmup, steps):
    factors = [Schedule(shape, warmup)(step, steps) for step in range(steps)]
    top = factors.index(1.0)
    assert top == int(warmup * steps)
    assert factors[: top + 1] == sorted(factors[: top + 1])
    assert factors[top:] == sorted(factors[top:], reverse=True)
    assert min(factors) > 0
