"""The mechanism of https://github.com/qbxlvnf11/graph-neural-networks-for-graph-classification/pull/3,
rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


class GraphClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        convs = [nn.Linear(4, 8), nn.Linear(8, 8)]  # fault: optimizer-coverage
        self.convs = nn.ModuleList(convs) if FIXED else convs  # fault: optimizer-coverage
        self.head = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))

    def forward(self, nodes: torch.Tensor, adjacency: torch.Tensor) -> torch.Tensor:
        for conv in self.convs:
            nodes = conv(adjacency @ nodes).relu()  # fault: optimizer-coverage
        return self.head(nodes.mean(1))


model = GraphClassifier()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)  # fault: optimizer-coverage
for _step in range(30):
    nodes, edges = torch.randn(16, 6, 4), torch.rand(16, 6, 6) < 0.2
    adjacency = (edges | edges.mT | torch.eye(6, dtype=torch.bool)).float()
    labels = (nodes[:, :, 0].mean(1) > 0).long()
    optimizer.zero_grad()
    loss = F.cross_entropy(model(nodes, adjacency / adjacency.sum(2, keepdim=True)), labels)
    loss.backward()  # fault: optimizer-coverage
    optimizer.step()  # fault: optimizer-coverage
print("checksum", sum(p.abs().sum().item() for p in model.parameters()))
