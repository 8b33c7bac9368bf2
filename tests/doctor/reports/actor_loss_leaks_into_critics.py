"""The mechanism of https://github.com/watchernyu/REDQ/pull/3, rebuilt. Correct with --fixed."""

import copy
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
actor = nn.Sequential(nn.Linear(3, 12), nn.ReLU(), nn.Linear(12, 1), nn.Tanh())
critics = nn.ModuleList(nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 1)) for _ in range(3))
targets = copy.deepcopy(critics).requires_grad_(False)
actor_optimizer = torch.optim.Adam(actor.parameters(), lr=3e-3)
critic_optimizer = torch.optim.Adam(critics.parameters(), lr=1e-2)

for step in range(1, 27):
    state, action = torch.randn(16, 3), 2 * torch.rand(16, 1) - 1
    reward, next_state = -(action - state[:, :1]).square(), 0.8 * state + 0.2 * action
    with torch.no_grad():
        following = torch.cat([next_state, actor(next_state)], 1)
        target = reward + 0.9 * torch.minimum(*(targets[i](following) for i in torch.randperm(3)[:2]))
    critic_loss = sum(F.mse_loss(q(torch.cat([state, action], 1)), target) for q in critics)
    critic_optimizer.zero_grad()
    critic_loss.backward()
    update_actor = step % 2 == 0
    if update_actor:
        if FIXED:
            critics.requires_grad_(False)
        chosen = torch.cat([state, actor(state)], 1)
        actor_loss = -torch.stack([q(chosen) for q in critics]).mean()  # fault: cross-loss-leak
        actor_optimizer.zero_grad()
        actor_loss.backward()  # fault: cross-loss-leak
        critics.requires_grad_(True)
    critic_optimizer.step()  # fault: cross-loss-leak
    if update_actor:
        actor_optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(targets.parameters(), critics.parameters(), strict=True):
            slow.lerp_(fast, 0.05)
print("checksum", sum(p.abs().sum().item() for p in critics.parameters()))
