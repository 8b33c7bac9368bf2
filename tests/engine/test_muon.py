import copy

import pytest
import torch
from torch import nn

from cycletrain import Updater
from cycletrain.engine.muon import Muon


def make_network():
    sizes = [(2, 8, 3), (8, 8, 3), (8, 8, 3), (8, 20, 1), (20, 2, 3)]
    return nn.Sequential(*(nn.Conv2d(*size) for size in sizes))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_it_is_pytorchs_muon_on_hidden_weights_and_adam_on_the_rest(device, layout):
    network = make_network()
    start = [parameter.detach().clone() for parameter in network.parameters()]
    hidden = [index in (2, 4, 6) for index in range(10)]
    twins = [nn.Parameter((p.flatten(1) if h else p).clone()) for p, h in zip(start, hidden, strict=True)]
    matrices, rest = (
        [p for p, h in zip(twins, hidden, strict=True) if h == wanted] for wanted in (True, False)
    )
    optimizers = [
        Muon(network.to(device, memory_format=layout).parameters(), 0.01, weight_decay=0.5, adam_factor=2),
        torch.optim.Muon(matrices, 0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(rest, 0.02, betas=(0.9, 0.99)),
    ]
    for _ in range(4):
        for parameter, twin in zip(network.parameters(), twins, strict=True):
            twin.grad = torch.randn_like(twin)
            parameter.grad = torch.empty_like(parameter).copy_(twin.grad.view(parameter.shape))
        for optimizer in optimizers:
            optimizer.step()
    for ours, theirs, first, is_hidden in zip(network.parameters(), twins, start, hidden, strict=True):
        expected = theirs.view(first.shape) - first
        # PyTorch orthogonalises in bf16.
        assert (ours.cpu() - first - expected).norm() < (0.03 if is_hidden else 1e-4) * expected.norm()


@pytest.mark.parametrize("faults", [[1], [0, 2]])
def test_a_skipped_step_leaves_no_trace(device, faults):
    clean = make_network().to(device)
    troubled, images = copy.deepcopy(clean), torch.randn(4, 1, 2, 9, 9, device=device)
    for network in (clean, troubled):
        updater = Updater({"net": Muon(network.parameters(), 0.01, weight_decay=0.5)})
        for step, image in enumerate(images):
            if network is troubled or step not in faults:
                updater.backward(network(image).square().sum() * (torch.nan if step in faults else 1), "net")
                assert updater.step().applied == (step not in faults)
    torch.testing.assert_close(troubled.state_dict(), clean.state_dict())
