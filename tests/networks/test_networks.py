from functools import partial

import pytest
import torch
import torch.nn.functional as F

from cycletrain.networks import EDSR, RRDB, Compact, ConvDegenerator, LinearDegenerator
from cycletrain.networks.prelu import PReLU
from tests.support import photo_tensor

GENERATORS = [
    partial(Compact, width=8, depth=2),
    partial(EDSR, width=8, depth=2),
    partial(RRDB, width=8, depth=1),
]
DEGENERATORS = [ConvDegenerator, LinearDegenerator]


@pytest.mark.parametrize("make", GENERATORS + DEGENERATORS)
@pytest.mark.parametrize("scale", [2, 3, 4, 8])
@pytest.mark.parametrize("channels", [1, 3])
def test_every_network_changes_the_size_and_trains_every_parameter(make, scale, channels):
    small, large = (2, channels, 5, 7), (2, channels, 5 * scale, 7 * scale)
    given, wanted = (small, large) if make in GENERATORS else (large, small)
    network, image = make(channels, scale), torch.rand(given)
    original = image.clone()
    with torch.autocast("cpu", torch.bfloat16):
        output = network(image)
    assert (output.shape, output.dtype) == (wanted, torch.float32)
    assert image.equal(original)
    assert network.to(memory_format=torch.channels_last)(image).stride() == torch.empty(wanted).stride()
    output.square().mean().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())


@pytest.mark.parametrize(("make", "count"), [(Compact, 621_424), (EDSR, 1_517_571), (RRDB, 16_697_987)])
def test_default_sizes_are_those_of_the_published_networks(make, count):
    assert sum(parameter.numel() for parameter in make(3, 4).parameters()) == count


def test_compact_adds_its_detail_to_the_nearest_neighbour():
    network, lr = Compact(3, 3, width=8, depth=1), photo_tensor()
    expected = F.pixel_shuffle(network.body(lr), 3) + F.interpolate(lr, scale_factor=3)
    torch.testing.assert_close(network(lr), expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_our_prelu_is_pytorchs_to_the_second_derivative(layout):
    ours = PReLU(3).double()
    ours.weight.detach().copy_(torch.tensor([0.25, -0.5, 1.5]))
    features = torch.randn(2, 3, 4, 5, dtype=torch.float64).to(memory_format=layout)
    inputs, head = (features.requires_grad_(), ours.weight), torch.randn_like(features)

    def derivatives(output):
        first = torch.autograd.grad((output.square() + output * head).sum(), inputs, create_graph=True)
        return output, first, torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)

    torch.testing.assert_close(derivatives(ours(features)), derivatives(F.prelu(*inputs)))
    zeros = torch.zeros_like(features, requires_grad=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, zeros, head) for y in (ours(zeros), F.prelu(zeros, ours.weight)))
    )


def test_the_linear_degenerator_starts_as_the_block_mean():
    torch.testing.assert_close(LinearDegenerator(3, 4)(photo_tensor()), F.avg_pool2d(photo_tensor(), 4))


def test_the_kernel_that_is_read_is_the_one_that_is_applied():
    network, hr = LinearDegenerator(3, 2, reach=1), photo_tensor()
    network.weight.detach().normal_()
    assert network.kernel.sum().item() == pytest.approx(1, abs=1e-6)
    torch.testing.assert_close(network(hr)[1, 2, 5, 7], (hr[1, 2, 8:14, 12:18] * network.kernel).sum())
