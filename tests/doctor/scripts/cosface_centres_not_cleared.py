"""Metric learning with class centres in the criterion; only the backbone's gradients are ever cleared."""

import sys

import torch
import torch.nn.functional as F
from torch import nn


class CosFace(nn.Module):
    def __init__(self, classes, width):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(classes, width))

    def forward(self, embeddings, identities):
        cosine = F.normalize(embeddings) @ F.normalize(self.centres).T
        margin = 0.2 * F.one_hot(identities, len(self.centres))
        return F.cross_entropy(8 * (cosine - margin), identities)


def run_epoch(backbone, criterion, optimizer, batches, fixed):
    for faces, identities in batches:
        if fixed:
            optimizer.zero_grad()
        else:
            backbone.zero_grad()  # fault: stale-grad
        criterion(backbone(faces), identities).backward()  # fault: stale-grad
        optimizer.step()  # fault: stale-grad


def main():
    torch.manual_seed(104)
    identities = torch.randint(5, (10, 12))
    faces = torch.randn(5, 14)[identities] + 0.4 * torch.randn(10, 12, 14)
    backbone = nn.Sequential(nn.Linear(14, 10, bias=False), nn.BatchNorm1d(10), nn.PReLU(), nn.Linear(10, 6))
    criterion = CosFace(5, 6)
    groups = [{"params": backbone.parameters()}, {"params": criterion.parameters(), "lr": 0.05}]
    optimizer = torch.optim.SGD(groups, lr=0.02, momentum=0.9)  # fault: stale-grad
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for _ in range(3):
        run_epoch(backbone, criterion, optimizer, zip(faces, identities, strict=True), "--fixed" in sys.argv)
        schedule.step()
    print("checksum", sum(p.double().abs().sum().item() for p in [*backbone.parameters(), criterion.centres]))


if __name__ == "__main__":
    main()
