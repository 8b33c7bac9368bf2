"""The mechanism of https://github.com/huggingface/transformers/issues/11583,
rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class PairScorer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.EmbeddingBag(20, 16), nn.Linear(16, 16), nn.Tanh())
        self.score = nn.Linear(16, 1)

    def forward(self, tokens: torch.Tensor, similarity: torch.Tensor) -> torch.Tensor:
        scores = self.score(self.encode(tokens))
        return nn.MSELoss()(scores.squeeze(-1) if FIXED else scores, similarity)  # fault: broadcast-loss


model = PairScorer()
opt = torch.optim.AdamW(model.parameters(), lr=2e-2)
for _ in range(32):
    tokens = torch.randint(20, (32, 5))
    loss = model(tokens, (tokens < 10).float().sum(1))  # fault: broadcast-loss
    loss.backward()  # fault: broadcast-loss
    opt.step()
    opt.zero_grad()
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
