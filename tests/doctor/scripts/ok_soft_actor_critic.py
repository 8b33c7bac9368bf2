"""Soft actor-critic with twin target critics and a learnt temperature; each step clears before it fills."""

import copy

import torch
from torch import nn


def minimise(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def twin_values(critics, state, action):
    return torch.cat([critic(torch.cat([state, action], 1)) for critic in critics], 1)


class SAC:
    def __init__(self):
        self.actor = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2))
        self.q = nn.ModuleList(nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1)) for _ in range(2))
        self.q_target = copy.deepcopy(self.q)
        self.log_alpha = torch.zeros((), requires_grad=True)
        self.actor_opt = torch.optim.Adam(self.actor.parameters(), 3e-3)
        self.q_opt = torch.optim.Adam(self.q.parameters(), 3e-3)
        self.alpha_opt = torch.optim.Adam([self.log_alpha], 3e-3)

    def act(self, state):
        mean, log_std = self.actor(state).chunk(2, 1)
        policy = torch.distributions.Normal(mean, log_std.clamp(-3, 1).exp())
        raw = policy.rsample()
        return raw.tanh(), (policy.log_prob(raw) - torch.log(1 - raw.tanh() ** 2 + 1e-6))[:, 0]

    def learn(self, state, action, reward, after):
        alpha = self.log_alpha.exp().detach()
        with torch.no_grad():
            next_action, log_prob = self.act(after)
            goal = reward + 0.9 * (twin_values(self.q_target, after, next_action).amin(1) - alpha * log_prob)
        minimise(self.q_opt, (twin_values(self.q, state, action) - goal[:, None]).square().mean())
        proposal, log_prob = self.act(state)
        minimise(self.actor_opt, (alpha * log_prob - twin_values(self.q, state, proposal).amin(1)).mean())
        minimise(self.alpha_opt, -self.log_alpha * (log_prob.mean().detach() - 1))
        for target, online in zip(self.q_target.parameters(), self.q.parameters(), strict=True):
            target.data.copy_(0.95 * target.data + 0.05 * online.data)


torch.manual_seed(207)
sac = SAC()
for _ in range(28):
    state, action = torch.randn(12, 2), 2 * torch.rand(12, 1) - 1
    after = 0.9 * state + 0.2 * action
    sac.learn(state, action, -after.square().sum(1), after)
print("checksum", sum(p.double().abs().sum().item() for m in (sac.actor, sac.q) for p in m.parameters()))
