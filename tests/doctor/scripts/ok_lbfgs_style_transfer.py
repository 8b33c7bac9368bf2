"""Style transfer: L-BFGS with a line search moves the pixels, against fixed targets from a frozen network."""

import torch
import torch.nn.functional as F
from torch import nn


def gram(features):
    flat = features.flatten(2)[0]
    return flat @ flat.T / flat.shape[1]


torch.manual_seed(208)
vision = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Softplus(), nn.Conv2d(4, 4, 3)).eval().requires_grad_(False)
photo, painting = torch.rand(1, 2, 8, 8), 3 * torch.randn(1, 2, 8, 8)
content, style = vision(photo), gram(vision(painting))
canvas = photo.clone().requires_grad_()
lbfgs = torch.optim.LBFGS([canvas], max_iter=2, max_eval=4, history_size=4, line_search_fn="strong_wolfe")


def closure():
    lbfgs.zero_grad()
    features = vision(canvas)
    roughness = canvas.diff(dim=2).square().mean() + canvas.diff(dim=3).square().mean()
    loss = F.mse_loss(features, content) + 100 * F.mse_loss(gram(features), style) + 0.01 * roughness
    loss.backward()
    return loss


for _ in range(30):
    lbfgs.step(closure)

print("checksum", canvas.double().abs().sum().item())
