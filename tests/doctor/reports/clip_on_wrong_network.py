"""The mechanism of https://github.com/google-deepmind/open_spiel/issues/827,
rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
torso = nn.Sequential(nn.Linear(5, 12), nn.ReLU())
policy_head, value_head = nn.Linear(12, 3), nn.Linear(12, 1)
policy_net, value_net = nn.Sequential(torso, policy_head), nn.Sequential(torso, value_head)
policy_optimizer = torch.optim.SGD(policy_net.parameters(), lr=0.1)
value_optimizer = torch.optim.SGD(value_net.parameters(), lr=0.1)

for step in range(1, 25):
    states = torch.randn(16, 5)
    with torch.no_grad():
        actions = torch.distributions.Categorical(logits=policy_net(states)).sample()
    returns = 10.0 * (actions == states[:, :3].argmax(1)).float()
    value_optimizer.zero_grad()
    F.mse_loss(value_net(states).squeeze(1), returns).backward()
    nn.utils.clip_grad_norm_(value_net.parameters(), 0.5)
    value_optimizer.step()
    if step % 2 == 0:
        with torch.no_grad():
            advantage = returns - value_net(states).squeeze(1)
        loss = (F.cross_entropy(policy_net(states), actions, reduction="none") * advantage).mean()
        policy_optimizer.zero_grad()
        loss.backward()  # fault: ineffective-clip
        clipped = policy_net if FIXED else value_head  # fault: ineffective-clip
        nn.utils.clip_grad_norm_(clipped.parameters(), 0.5)  # fault: ineffective-clip
        policy_optimizer.step()  # fault: ineffective-clip
print("checksum", sum(p.abs().sum().item() for p in policy_net.parameters()))
