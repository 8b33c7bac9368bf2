import pytest
import torch
from torch import nn

from cycletrain.engine.average import MovingAverage


def test_the_average_warms_up_and_ignores_skipped_steps(device):
    source = nn.BatchNorm1d(1, device=device)
    average = MovingAverage(source, decay=0.3).to(device)
    expected, statistic, updates = 1.0, 0.0, 0
    for step, applied in enumerate([True, False, True, True, True, True, False]):
        nn.init.constant_(source.weight, step + 2)
        source.running_mean.fill_(step + 1)
        average.update(source, torch.tensor(applied, device=device))
        if applied:
            decay = min(0.3, (1 + updates) / (10 + updates))
            expected, statistic, updates = decay * expected + (1 - decay) * (step + 2), step + 1, updates + 1
        assert average.network.weight.item() == pytest.approx(expected)
        assert average.network.running_mean.item() == statistic
