"""The mechanism of https://github.com/yudi-mars/daisyRec/pull/15, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(10, 4), nn.Embedding(12, 4)
        self.score = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, user: torch.Tensor, item: torch.Tensor) -> torch.Tensor:
        out = self.score(self.users(user) * self.items(item)).view(-1)
        return out if FIXED else torch.sigmoid(out)  # fault: double-activation


model = Recommender()
criterion = nn.BCEWithLogitsLoss(reduction="sum")  # fault: double-activation
optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
clicks = (torch.randn(10, 2) @ torch.randn(2, 12) > 0).float()
for _step in range(32):
    user, item = torch.randint(10, (32,)), torch.randint(12, (32,))
    model.zero_grad()
    loss = criterion(model(user, item), clicks[user, item])  # fault: double-activation
    loss.backward()  # fault: double-activation
    optimizer.step()
print("checksum", sum(p.abs().sum().item() for p in model.parameters()))
