"""A physics-informed net for u'' = -sin x; the second derivative has no graph, so only the ends train."""

import math
import sys

import torch
from torch import nn
from torch.autograd import grad


class PoissonSolver:
    def __init__(self, fixed):
        self.fixed = fixed
        self.u = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 1))
        self.u.double()
        self.optimizer = torch.optim.Adam(self.u.parameters(), lr=5e-3)
        self.ends = torch.tensor([[0.0], [math.pi]], dtype=torch.float64)

    def residual(self, x):
        ones = torch.ones_like(x)
        u_x = grad(self.u(x), x, ones, create_graph=True)[0]
        u_xx = grad(u_x, x, ones, create_graph=self.fixed)[0]  # fault: missing-create-graph
        return u_xx + x.detach().sin()  # fault: missing-create-graph

    def loss(self):
        x = (math.pi * torch.rand(20, 1, dtype=torch.float64)).requires_grad_()
        interior = self.residual(x).pow(2).mean()  # fault: missing-create-graph
        boundary = self.u(self.ends).pow(2).mean()
        return interior + 10 * boundary  # fault: missing-create-graph

    def solve(self, iterations):
        for _ in range(iterations):
            self.optimizer.zero_grad()
            self.loss().backward()  # fault: missing-create-graph
            self.optimizer.step()


torch.manual_seed(107)
solver = PoissonSolver("--fixed" in sys.argv)
solver.solve(30)
print("checksum", sum(p.abs().sum().item() for p in solver.u.parameters()))
