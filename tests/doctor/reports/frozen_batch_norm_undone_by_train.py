"""The mechanism of https://github.com/poppinace/indexnet_matting/issues/35, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Matting(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(4, 6, 3, padding=1), nn.BatchNorm2d(6), nn.Conv2d(6, 1, 1)
        self.freeze_statistics()  # fault: wrong-mode

    def freeze_statistics(self) -> None:
        self.norm.eval()  # fault: wrong-mode

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.conv(image)).relu())  # fault: wrong-mode


model = Matting()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
images = torch.rand(8, 2, 4, 6, 6)
for _epoch in range(4):
    model.train()  # fault: wrong-mode
    if FIXED:
        model.freeze_statistics()
    for image in images:
        alpha = image[:, :1] * image[:, 3:]
        loss = ((model(image) - alpha).square() + 1e-6).sqrt().mean()  # fault: wrong-mode
        optimizer.zero_grad()
        loss.backward()  # fault: wrong-mode
        optimizer.step()
print("checksum", sum(p.abs().sum().item() for p in model.parameters()))
