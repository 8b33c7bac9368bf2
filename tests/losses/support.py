"""What every loss of two images must satisfy."""

import pytest
import torch
import torch.nn.functional as F

from cycletrain.errors import Refusal
from tests.support import photo_tensor


def pair(side, channels=3):
    """A blurred and noisy batch, and the photos that it was made of."""
    target = photo_tensor("chelsea", side)[:, :channels].contiguous()
    noise = torch.randn(target.shape, generator=torch.Generator().manual_seed(0))
    return F.avg_pool2d(target, 3, 1, 1, count_include_pad=False) + 0.03 * noise, target


def term(name, loss, of="reconstruction"):
    return f"+losses.generator.{name}={{weight:1,of:{of},loss:{{_target_:cycletrain.losses.{loss}}}}}"


def value_and_gradient(loss, prediction, target):
    prediction = prediction.clone().requires_grad_()
    value = loss(prediction, target)
    return value.detach(), torch.autograd.grad(value, prediction)[0]


def assert_same_loss(ours, theirs, prediction, target, tolerance=1e-5):
    value, gradient = value_and_gradient(ours, prediction, target)
    expected_value, expected_gradient = value_and_gradient(theirs, prediction, target)
    assert value > 0
    assert float(value) == pytest.approx(float(expected_value), rel=tolerance, abs=0)
    assert (gradient - expected_gradient).norm() <= tolerance * expected_gradient.norm()


def assert_sound(loss, least, colors=(1, 3)):
    """`least` is the smallest side that it accepts."""
    for channels in colors:
        prediction, target = pair(max(least, 16), channels)
        for same in (target, torch.zeros_like(target)):
            assert all(found.isfinite().all() for found in value_and_gradient(loss, same, same))

    def in_parts(a, b):
        return (loss(a[:1], b[:1]) + loss(a[1:], b[1:])) / 2

    assert_same_loss(loss, in_parts, prediction, target, tolerance=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = loss(prediction.bfloat16(), target)
    assert mixed == loss(prediction.bfloat16().float(), target)
    assert loss(prediction[..., :least, :least], target[..., :least, :least]).isfinite()
    if least > 1:
        with pytest.raises(Refusal, match=f"needs {least} pixels a side"):
            loss(prediction[..., : least - 1], target[..., : least - 1])
    with pytest.raises(Refusal, match="has shape"):
        loss(prediction[:1], target)
