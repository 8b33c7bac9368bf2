"""An embedding with a pairwise margin loss; the root of the zero self-distances has no finite gradient."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FLOOR = 1e-12 if "--fixed" in sys.argv else 0.0


def distance_matrix(points):
    squared = (points[:, None] - points[None]).pow(2).sum(-1)
    return (squared + FLOOR).sqrt()  # fault: non-finite-loss-term


def margin_loss(points, labels):
    distances = distance_matrix(points)  # fault: non-finite-loss-term
    same = labels[:, None] == labels[None]
    others = ~torch.eye(len(points), dtype=torch.bool)
    return torch.where(same, distances, F.relu(1.5 - distances))[others].mean()


torch.manual_seed(106)
prototypes = torch.randn(3, 9)
embedder = nn.Sequential(nn.Linear(9, 12), nn.Softsign(), nn.Linear(12, 4))
classifier = nn.Linear(4, 3)
weights = [*embedder.parameters(), *classifier.parameters()]
opt = torch.optim.Adamax(weights, lr=0.01)

for it in range(30):
    labels = torch.randint(3, (10,))
    points = embedder(prototypes[labels] + 0.5 * torch.randn(10, 9))
    loss = F.cross_entropy(classifier(points), labels)
    if it >= 4:
        loss = loss + 0.5 * margin_loss(points, labels)  # fault: non-finite-loss-term
    opt.zero_grad()
    loss.backward()  # fault: non-finite-loss-term
    opt.step()  # fault: non-finite-loss-term

print("checksum", sum(w.double().abs().sum().item() for w in weights))
