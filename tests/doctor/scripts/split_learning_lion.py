"""Split learning with a Lion that writes `.data`; the server steps before it derives the client's reply."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

REPLY_FIRST = "--fixed" in sys.argv


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p.data))
                direction = momentum.lerp(p.grad.data, 0.1).sign()
                p.data.add_(direction, alpha=-group["lr"])  # fault: stale-weights
                momentum.lerp_(p.grad.data, 0.01)


def serve(activations, labels):
    received = activations.detach().requires_grad_()
    loss = F.cross_entropy(server(received), labels)  # fault: stale-weights
    server_opt.zero_grad()
    loss.backward(inputs=list(server.parameters()), retain_graph=True)
    if not REPLY_FIRST:
        server_opt.step()  # fault: stale-weights
    (reply,) = torch.autograd.grad(loss, received)  # fault: stale-weights
    if REPLY_FIRST:
        server_opt.step()
    return reply


torch.manual_seed(103)
client = nn.Sequential(nn.Linear(7, 9), nn.ELU())
server = nn.Sequential(nn.Linear(9, 9), nn.ELU(), nn.Linear(9, 4))
client_opt = torch.optim.SGD(client.parameters(), lr=0.1)
server_opt = Lion(server.parameters(), lr=0.01)

for records in torch.randn(30, 16, 7):
    smashed = client(records)
    client_opt.zero_grad()
    smashed.backward(serve(smashed, records[:, :4].argmax(1)))  # fault: stale-weights
    client_opt.step()

print("checksum", sum(p.double().abs().sum().item() for p in [*client.parameters(), *server.parameters()]))
