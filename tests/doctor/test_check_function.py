import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd.function import once_differentiable

from cycletrain import check_function
from cycletrain.bugs import find
from cycletrain.losses import L1, Charbonnier, SSIMLoss
from cycletrain.networks import Compact
from tests.support import photo_tensor

# A correct function must not even get a warning.
pytestmark = pytest.mark.filterwarnings("error")


def cube(backward, forward=lambda ctx, x: x**3):
    """A Function with this backward, which is given the context, x and the head gradient."""

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(ctx, x)

        @staticmethod
        def backward(ctx, head):
            return backward(ctx, *ctx.saved_tensors, head)

    return Cube


def faults(*arguments, **options):
    with pytest.raises(AssertionError) as caught:
        check_function(*arguments, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "version", "fault"),
    [
        ("stable-dreamfusion-158", "Broken", "backward-ignores-head-grad"),
        ("taichi-8101", "Broken", "backward-writes-grad"),
        ("taichi-8101", "BrokenZeros", "backward-writes-grad"),
        ("taichi-8101", "BrokenStrides", "non-contiguous-head"),
        ("mxnet-15120", "Broken", "wrong-double-backward.*by input 0.*by the head gradient"),
        ("pytorch-1569", "Broken", "backward-consumes-state"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_the_founding_bugs_are_caught_and_their_fixes_pass(name, version, fault):
    bug = find(name).load()
    with pytest.raises(AssertionError, match=fault):
        check_function(getattr(bug, version), *bug.example_inputs())
    assert check_function(bug.Fixed, *bug.example_inputs())


@pytest.mark.parametrize("loss", [Charbonnier(), SSIMLoss(), L1()], ids=lambda loss: type(loss).__name__)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_our_losses_pass(loss, dtype, device):
    target = photo_tensor(side=16, dtype=dtype).to(device)
    assert check_function(loss, target + 0.1 * torch.randn_like(target), target)


def test_our_network_with_its_own_prelu_passes():
    assert check_function(Compact(1, 2, 4, 1), torch.rand(2, 1, 5, 5))


@given(st.booleans(), st.integers(1, 3), st.integers(0, 2), st.integers(1, 2), st.sampled_from([1, 2]))
def test_pytorchs_convolutions_pass(transposed, stride, padding, dilation, groups):
    layer = (nn.ConvTranspose2d if transposed else nn.Conv2d)(
        2, 4, 3, stride, padding, dilation=dilation, groups=groups
    )
    assert check_function(layer, torch.randn(2, 2, 7, 6))


@pytest.mark.parametrize(
    "function",
    [
        *(
            F.relu,
            F.gelu,
            torch.abs,
            torch.fft.rfft,
            torch.sort,
            nn.Dropout(),
            nn.BatchNorm1d(6),
            nn.GRU(6, 3),
        ),
        lambda x: {"sum": x.sum(), "rest": [x.softmax(-1), x.argmax()]},
        lambda x: x.float().exp().log1p(),
        lambda x: x.relu_(),
        lambda x: x.softmax(1).sum(1),
    ],
)
def test_other_correct_functions_pass(function):
    assert check_function(function, torch.randn(5, 6))


@given(st.floats(1.001, 3), st.integers(1, 300))
def test_a_gradient_that_is_slightly_wrong_is_caught(factor, size):
    wrong = cube(lambda ctx, x, head: factor * 3 * x**2 * head)
    assert "wrong-gradient" in faults(wrong, torch.randn(size))


def test_one_wrong_element_among_many_is_caught():
    mask = torch.arange(2000) != 1234
    assert "wrong-gradient" in faults(cube(lambda ctx, x, head: 3 * x**2 * head * mask), torch.rand(2000) + 1)


def test_a_backward_that_fails_under_a_loss_scale_is_caught():
    clipped = cube(lambda ctx, x, head: 3 * x**2 * head.clamp(-100, 100))
    assert torch.autograd.gradcheck(clipped.apply, torch.randn(4, dtype=torch.float64, requires_grad=True))
    assert "multiplying that by 65536" in faults(clipped, torch.randn(4))


def test_changed_inputs_are_caught():
    x = torch.randn(4)
    assert "backward changes input 0" in faults(cube(lambda ctx, x, head: x.data.pow_(2) * 3 * head), x)
    assert "changes its incoming gradient" in faults(cube(lambda ctx, x, head: head.mul_(3 * x**2)), x)
    in_forward = cube(lambda ctx, x, head: head, lambda ctx, x: x.data.add_(1).clone())
    assert "forward changes input 0" in faults(in_forward, x)


def test_state_shared_between_calls_is_caught():
    latest = {}
    shared = cube(
        lambda ctx, x, head: latest["slope"] * head, lambda ctx, x: latest.update(slope=3 * x**2) or x**3
    )
    assert "shared-state" in faults(shared, torch.randn(4))


def test_second_derivatives_can_be_waived_in_two_ways():
    def backward(ctx, x, head):
        return 3 * x.detach() ** 2 * head

    x, marked = torch.randn(4), cube(backward)
    assert "wrong-double-backward" in faults(marked, x)
    assert check_function(marked, x, second_order=False)
    marked = type("Marked", (marked,), {"backward": staticmethod(once_differentiable(marked.backward))})
    assert check_function(marked, x)


def test_a_straight_through_gradient_gets_a_warning():
    with pytest.warns(UserWarning, match="stand-in"):
        assert check_function(cube(lambda ctx, x, head: head, lambda ctx, x: x.round()), torch.randn(4))


def test_zeros_at_a_kink_are_no_fault():
    assert check_function(F.relu, torch.randn(20).relu())


def test_a_built_in_without_a_second_derivative_gets_a_warning():
    with pytest.warns(UserWarning, match="cdist: second derivatives are unchecked"):
        assert check_function(torch.cdist, torch.randn(3, 2), torch.randn(4, 2))


def test_it_leaves_no_trace():
    network, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()), torch.randn(4, 3, requires_grad=True)
    before = torch.get_rng_state(), random.getstate(), x.detach().clone()
    check_function(network, x)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    assert torch.equal(x, before[2])
    assert [tensor.grad for tensor in (x, *network.parameters())] == [None] * 3
    assert network[0].num_batches_tracked == 0


def test_it_works_under_no_grad():
    with torch.no_grad():
        assert check_function(torch.tanh, torch.randn(3))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((3, torch.ones(2)), "needs a Function"),
        ((torch.neg, torch.arange(2)), "nothing to differentiate"),
        ((torch.detach, torch.ones(2)), "requires a gradient"),
        ((torch.log, -torch.ones(2)), "inside its domain"),
    ],
)
def test_what_cannot_be_checked_is_refused(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        check_function(*arguments)
