"""The mechanism of https://github.com/jingyaogong/minimind/issues/140, rebuilt. Correct with --fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class SparseLM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.gate, self.head = nn.Embedding(16, 8), nn.Linear(8, 4, bias=False), nn.Linear(8, 16)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        shares = self.gate(x).softmax(-1)
        chosen = F.one_hot(shares.topk(2).indices, 4).sum(1).float()
        self.balance = 0.1 * 2 * (chosen.mean(0) * shares.mean(0)).sum()  # fault: unused-loss
        outputs = torch.stack([F.silu(expert(x)) for expert in self.experts], dim=1)
        return self.head(x + ((shares * chosen).unsqueeze(-1) * outputs).sum(1))


model = SparseLM()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for _ in range(30):
    tokens = torch.randint(16, (48,))
    loss = F.cross_entropy(model(tokens), (tokens + 1) % 16)  # fault: unused-loss
    if FIXED:
        loss = loss + model.balance
    loss.backward()  # fault: unused-loss
    opt.step()
    opt.zero_grad()
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
