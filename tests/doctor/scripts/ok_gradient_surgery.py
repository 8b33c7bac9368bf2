"""Two tasks on one trunk: a backward each over a retained graph, conflicts projected out, `.grad` by hand."""

import torch
import torch.nn.functional as F
from torch import nn


def flat_gradient(loss, parameters, last):
    for p in parameters:
        p.grad = None
    loss.backward(retain_graph=not last)
    return torch.cat([p.grad.flatten() for p in parameters])


def without_conflict(mine, theirs):
    return mine - (mine @ theirs).clamp(max=0) / (theirs @ theirs + 1e-12) * theirs


torch.manual_seed(209)
trunk = nn.Sequential(nn.Linear(5, 8), nn.Tanh())
price, category = nn.Linear(8, 1), nn.Linear(8, 3)
shared = list(trunk.parameters())
trunk_opt = torch.optim.Adam(shared, lr=0.01)
heads_opt = torch.optim.SGD([*price.parameters(), *category.parameters()], lr=0.05)

for listings in torch.randn(30, 12, 5):
    features = trunk(listings)
    price_loss = F.mse_loss(price(features), listings.sum(1, keepdim=True))
    category_loss = F.cross_entropy(category(features), listings[:, :3].argmin(1))
    heads_opt.zero_grad()
    first = flat_gradient(price_loss, shared, last=False)
    second = flat_gradient(category_loss, shared, last=True)
    merged = without_conflict(first, second) + without_conflict(second, first)
    for p, piece in zip(shared, merged.split([p.numel() for p in shared]), strict=True):
        p.grad = piece.view_as(p)
    trunk_opt.step()
    heads_opt.step()

weights = [*shared, *price.parameters(), *category.parameters()]
print("checksum", sum(w.double().abs().sum().item() for w in weights))
