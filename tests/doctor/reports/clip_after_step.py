"""The mechanism of https://github.com/VGraphRNN/VGRNN/issues/4, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
encoder, prior, cell = nn.Linear(18, 8), nn.Linear(8, 4), nn.GRUCell(4, 8)
model = nn.ModuleList([encoder, prior, cell])
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
edges = torch.rand(3, 10, 10) < 0.15
snapshots = (edges | edges.mT | torch.eye(10, dtype=torch.bool)).float()

for _epoch in range(24):
    optimizer.zero_grad()
    state, loss = torch.zeros(10, 8), torch.zeros(())
    for graph in snapshots:
        mixing = graph / graph.sum(1, keepdim=True)
        mean, log_std = encoder(mixing @ torch.cat([torch.eye(10), state], 1)).chunk(2, 1)
        latent = mean + log_std.exp() * torch.randn_like(mean)
        divergence = 0.5 * ((mean - prior(state)).square() + (2 * log_std).exp() - 1) - log_std
        error = F.binary_cross_entropy_with_logits(latent @ latent.T, graph, reduction="sum")
        loss = loss + error + divergence.sum()
        state = cell(latent, state)
    loss.backward()
    if FIXED:
        nn.utils.clip_grad_norm_(model.parameters(), 10.0)
    optimizer.step()  # fault: ineffective-clip
    if not FIXED:
        nn.utils.clip_grad_norm_(model.parameters(), 10.0)  # fault: ineffective-clip
print("checksum", sum(p.abs().sum().item() for p in model.parameters()))
