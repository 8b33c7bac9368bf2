"""Checkpointed residual blocks with layer drop; one loss feeds SparseAdam for the table and fused AdamW."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(8), nn.Linear(8, 12), nn.GELU(), nn.Dropout(0.1), nn.Linear(12, 8))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.tags = Block(), Block(), nn.Linear(8, 4)

    def forward(self, h):
        h = h + checkpoint(self.first, h, use_reentrant=True)
        if torch.rand(()) > 0.3:
            h = h + checkpoint(self.second, h, use_reentrant=False) / 0.7
        return self.tags(h)


torch.manual_seed(212)
table, tagger = nn.Embedding(40, 8, sparse=True), Tagger()
optimizers = [
    torch.optim.SparseAdam(table.parameters(), lr=0.02),
    torch.optim.AdamW(tagger.parameters(), lr=5e-3, fused=True),
]

for words in torch.randint(40, (30, 16)):
    nn.functional.cross_entropy(tagger(table(words)), words % 4).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()

print("checksum", sum(p.double().abs().sum().item() for m in (table, tagger) for p in m.parameters()))
