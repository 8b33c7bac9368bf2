"""PPO on a contextual bandit; every epoch differentiates the rollout's forward, made before the updates."""

import sys

import torch
from torch import nn
from torch.distributions import Categorical


class Agent:
    def __init__(self, reevaluate):
        self.reevaluate = reevaluate
        self.policy = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 3))
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=5e-3, eps=1e-5)

    def distribution(self, observations):
        return Categorical(logits=self.policy(observations))  # fault: stale-weights

    def collect(self):
        observations = torch.randn(24, 5)
        choice = self.distribution(observations)  # fault: stale-weights
        actions = choice.sample()
        rewards = (actions == observations[:, :3].argmax(1)).float()
        return observations, actions, choice.log_prob(actions), rewards - rewards.mean()

    def improve(self, observations, actions, log_probs, advantages):
        old_log_probs = log_probs.detach()
        for _epoch in range(3):
            if self.reevaluate:
                log_probs = self.distribution(observations).log_prob(actions)
            ratio = (log_probs - old_log_probs).exp()
            surrogate = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            self.optimizer.zero_grad()
            (-surrogate.mean()).backward(retain_graph=not self.reevaluate)  # fault: stale-weights
            self.optimizer.step()  # fault: stale-weights


torch.manual_seed(102)
agent = Agent(reevaluate="--fixed" in sys.argv)
for _rollout in range(10):
    agent.improve(*agent.collect())
print("checksum", sum(p.double().abs().sum().item() for p in agent.policy.parameters()))
