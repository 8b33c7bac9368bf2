"""The mechanism of https://github.com/Trusted-AI/adversarial-robustness-toolbox/issues/1579,
rebuilt. Correct with --fixed."""

import copy
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Classifier:
    def __init__(self, net: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.net, self.optimizer = net, optimizer

    def fresh_copy(self) -> "Classifier":
        net = copy.deepcopy(self.net)  # fault: optimizer-coverage
        for layer in net.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()
        if FIXED:
            return Classifier(net, torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9))
        return Classifier(net, self.optimizer)  # fault: optimizer-coverage

    def fit(self, steps: int) -> None:
        for _step in range(steps):
            inputs = torch.randn(16, 6)
            self.optimizer.zero_grad()
            loss = F.cross_entropy(self.net(inputs), inputs[:, :3].argmax(1))
            loss.backward()  # fault: optimizer-coverage
            self.optimizer.step()  # fault: optimizer-coverage


net = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))
optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)  # fault: optimizer-coverage
original = Classifier(net, optimizer)
original.fit(12)
clone = original.fresh_copy()  # fault: optimizer-coverage
clone.fit(24)  # fault: optimizer-coverage
print("checksum", sum(p.abs().sum().item() for p in clone.net.parameters()))
