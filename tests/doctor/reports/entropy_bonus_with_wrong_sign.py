"""The mechanism of https://github.com/MrSyee/pg-is-all-you-need/issues/37, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
actor = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 1))
actor_optimizer = torch.optim.Adam(actor.parameters(), lr=3e-3)
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-2)
state = torch.randn(8, 3)

for _step in range(20):
    mean, spread = actor(state).chunk(2, 1)
    policy = torch.distributions.Normal(2 * mean.tanh(), F.softplus(spread) + 1e-3)
    action = policy.sample()
    log_prob = policy.log_prob(action)
    reward = -(action - state[:, :1]).square()
    next_state = 0.8 * state + 0.1 * action + 0.3 * torch.randn(8, 3)
    value = critic(state)
    with torch.no_grad():
        target = reward + 0.9 * critic(next_state)
    critic_optimizer.zero_grad()
    F.smooth_l1_loss(value, target).backward()
    critic_optimizer.step()

    loss = -(target - value).detach() * log_prob
    entropy = policy.entropy() if FIXED else -log_prob  # fault: wrong-sign
    loss = loss - 0.05 * entropy if FIXED else loss + 0.05 * entropy  # fault: wrong-sign
    actor_optimizer.zero_grad()
    loss.mean().backward()  # fault: wrong-sign
    actor_optimizer.step()
    state = next_state
print("checksum", sum(p.abs().sum().item() for p in actor.parameters()))
