"""LoRA fine-tuning; the frozen backbone still runs without autograd, so the adapters inside never train."""

import sys

import torch
from torch import nn

TRACK_BACKBONE = "--fixed" in sys.argv


class LoRA(nn.Module):
    def __init__(self, base, rank=2):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(0.3 * torch.randn(base.in_features, rank))  # fault: params-cut-from-graph
        self.up = nn.Parameter(torch.zeros(rank, base.out_features))  # fault: params-cut-from-graph

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up  # fault: params-cut-from-graph


def embed(documents):
    with torch.set_grad_enabled(TRACK_BACKBONE):  # fault: params-cut-from-graph
        return backbone(documents).mean(1)  # fault: params-cut-from-graph


torch.manual_seed(116)
backbone = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.LayerNorm(8))
backbone.requires_grad_(False)
for position in (1, 3):
    backbone[position] = LoRA(backbone[position])
sentiment = nn.Linear(8, 2)
trainable = [p for module in (backbone, sentiment) for p in module.parameters() if p.requires_grad]
optimizer = torch.optim.AdamW(trainable, lr=0.01)  # fault: params-cut-from-graph
warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=5)

for documents in torch.randint(20, (30, 8, 5)):
    positive = (documents.float().mean(1) > 9.5).long()
    logits = sentiment(embed(documents))  # fault: params-cut-from-graph
    nn.functional.cross_entropy(logits, positive).backward()  # fault: params-cut-from-graph
    nn.utils.clip_grad_norm_(trainable, 1.0)
    optimizer.step()  # fault: params-cut-from-graph
    warmup.step()
    optimizer.zero_grad()

print("checksum", sum(p.double().abs().sum().item() for p in trainable))
