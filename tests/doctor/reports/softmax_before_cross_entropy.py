"""The mechanism of https://github.com/lansinuote/Huggingface_Toturials/issues/6,
rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
backbone = nn.Sequential(nn.Embedding(20, 16), nn.LayerNorm(16)).eval().requires_grad_(False)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(16, 2)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            states = backbone(tokens)
        scores = self.head(states[:, 0])
        return scores if FIXED else scores.softmax(dim=1)  # fault: double-activation


model = Classifier().train()
opt = torch.optim.AdamW(model.parameters(), lr=2e-2)
criterion = nn.CrossEntropyLoss()
for _ in range(30):
    tokens = torch.randint(20, (16, 6))
    loss = criterion(model(tokens), tokens[:, 0] % 2)  # fault: double-activation
    loss.backward()  # fault: double-activation
    opt.step()
    opt.zero_grad()
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
