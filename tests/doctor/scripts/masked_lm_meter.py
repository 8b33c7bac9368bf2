"""A masked-token transformer; the loss meter sums live tensors, so it keeps every step's graph."""

import sys
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Meter:
    total: float = 0.0
    count: int = 0

    def update(self, value, n):
        self.total += value * n  # fault: graph-retention
        self.count += n


class MaskedLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(13, 8)
        self.positions = nn.Parameter(0.1 * torch.randn(6, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.vocabulary = nn.Linear(8, 13)

    def forward(self, sentences, hidden):
        states = self.layer(self.tokens(sentences.masked_fill(hidden, 12)) + self.positions)
        return nn.functional.cross_entropy(self.vocabulary(states[hidden]), sentences[hidden])


torch.manual_seed(105)
fixed = "--fixed" in sys.argv
lm = MaskedLM()
adamw = torch.optim.AdamW(lm.parameters(), lr=4e-3)
meter = Meter()

for step in range(30):
    sentences = (torch.randint(12, (4, 1)) + torch.arange(6)) % 12
    hidden = (torch.arange(6) == step % 6).expand(4, 6)
    loss = lm(sentences, hidden)  # fault: graph-retention
    loss.backward()  # fault: graph-retention
    adamw.step()
    adamw.zero_grad(set_to_none=True)
    meter.update(loss.item() if fixed else loss, len(sentences))  # fault: graph-retention

print("checksum", sum(p.double().abs().sum().item() for p in lm.parameters()))
