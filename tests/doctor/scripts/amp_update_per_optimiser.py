"""An fp16 recommender with two optimisers; the scale is updated after each, while the second still waits."""

import sys

import torch
from torch import nn

UPDATE_ONCE = "--fixed" in sys.argv


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleDict({"user": nn.Embedding(9, 4), "item": nn.Embedding(14, 4)})
        self.tower = nn.Sequential(nn.Linear(8, 10), nn.ReLU(), nn.Linear(10, 1))

    def forward(self, users, items):
        return self.tower(torch.cat([self.tables["user"](users), self.tables["item"](items)], 1))[:, 0]


def step_all(scaler, optimizers):
    for optimizer in optimizers:
        scaler.step(optimizer)  # fault: scale-changed-between-steps
        if not UPDATE_ONCE:
            scaler.update()  # fault: scale-changed-between-steps
        optimizer.zero_grad()
    if UPDATE_ONCE:
        scaler.update()


torch.manual_seed(120)
ratings = torch.rand(9, 14)
model = Recommender()
optimizers = [torch.optim.Adam(model.tower.parameters(), 5e-3), torch.optim.SGD(model.tables.parameters(), 1)]
scaler = torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=7)

for _ in range(30):
    users, items = torch.randint(9, (16,)), torch.randint(14, (16,))
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.mse_loss(model(users, items).float(), ratings[users, items])
    scaler.scale(loss).backward()  # fault: scale-changed-between-steps
    step_all(scaler, optimizers)  # fault: scale-changed-between-steps

print("checksum", sum(p.double().abs().sum().item() for p in model.parameters()))
