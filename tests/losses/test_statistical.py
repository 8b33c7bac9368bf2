import pytest
import torch
import torch.nn.functional as F

from cycletrain.losses import KernelPrior, NoiseLoss, SpectrumLoss
from cycletrain.networks import SensorNoise
from tests.support import photo


def patches(name, count=64, side=16):
    image = torch.from_numpy(photo(name)).float()[None, None] / 255
    crops = F.unfold(image, side, stride=side)[0].T.view(-1, 1, side, side)
    return crops[torch.randperm(len(crops))[:count]]


def test_spectra_tell_blur_apart_and_not_contrast_or_content():
    ours, others = patches("grass"), patches("grass")
    blurred = F.avg_pool2d(others, 3, 1, 1, count_include_pad=False)
    assert SpectrumLoss()(ours, 0.2 + 0.6 * ours) < 1e-3
    assert SpectrumLoss()(ours, others) < 0.05 * SpectrumLoss()(ours, blurred)


def test_noise_statistics_teach_the_network_level_grain_colour_and_dependence_on_light():
    def real(clean):
        shared = F.avg_pool2d(torch.randn(len(clean), 1, 16, 17), (1, 2), 1) * 2**0.5
        return 0.04 * clean.sqrt() * torch.cat([shared, shared, torch.randn_like(shared)], 1)

    def statistics(noise, clean):
        red, green, blue = (noise / noise.std()).unbind(1)
        products = (red * green, red * blue, red[..., 1:] * red[..., :-1], red[:, 1:] * red[:, :-1])
        levels = (25 * noise[clean < 0.4].std(), 25 * noise[clean > 0.6].std())
        return torch.stack([*(each.mean() for each in products), *levels])

    network, clean = SensorNoise(3), torch.linspace(0.1, 0.9, 16).view(16, 1, 1, 1).expand(16, 3, 16, 16)
    optimizer = torch.optim.Adam(network.parameters(), 0.05)
    for step in range(400):
        optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / 400)  # The mixing moves at a fifth of this.
        optimizer.zero_grad()
        NoiseLoss()(clean + network(clean, torch.randn_like(clean)), clean + real(clean), clean).backward()
        optimizer.step()
    clean = clean.repeat(8, 1, 1, 1)
    made = network(clean, torch.randn_like(clean)).detach()
    torch.testing.assert_close(statistics(made, clean), statistics(real(clean), clean), rtol=0, atol=0.08)


def test_one_blur_costs_the_prior_the_same_at_every_scale():
    def cost(scale):
        ramp = (torch.arange(7 * scale) + 0.5) / scale - 3.5
        kernel = torch.exp(-(ramp**2 + ramp[:, None] ** 2) / 2 / 0.7**2)
        return float(KernelPrior(scale)(kernel / kernel.sum()))

    assert [cost(scale) for scale in (2, 3, 8)] == pytest.approx([cost(4)] * 3, rel=0.15)
