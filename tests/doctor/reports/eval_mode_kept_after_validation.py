"""The mechanism of https://github.com/wkentaro/pytorch-fcn/pull/56, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Dropout2d(0.5), nn.Conv2d(8, 3, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
images, held_out = torch.randn(12, 2, 3, 6, 6), torch.randn(4, 3, 6, 6)


def validate() -> float:
    model.eval()  # fault: wrong-mode
    with torch.no_grad():
        score = F.cross_entropy(model(held_out), held_out.argmax(1)).item()
    if FIXED:
        model.train()
    return score


scores = []
for epoch in range(3):
    model.train()
    for index, image in enumerate(images):
        if (epoch * len(images) + index) % 8 == 0:
            scores.append(validate())  # fault: wrong-mode
        optimizer.zero_grad()
        loss = F.cross_entropy(model(image), image.argmax(1))  # fault: wrong-mode
        loss.backward()  # fault: wrong-mode
        optimizer.step()  # fault: wrong-mode
print("checksum", sum(p.abs().sum().item() for p in model.parameters()))
