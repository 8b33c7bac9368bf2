"""The mechanism of https://github.com/thesouther/MARL/issues/8, rebuilt. Correct with --fixed."""

import copy
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
agent = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
mixer = nn.Linear(8, 3)
target_agent = copy.deepcopy(agent).requires_grad_(False)
target_mixer = copy.deepcopy(mixer).requires_grad_(False)
params = [*agent.parameters(), *mixer.parameters()]
optimizer = torch.optim.RMSprop(params, lr=5e-3)


def team_value(net: nn.Module, values: torch.Tensor, obs: torch.Tensor) -> torch.Tensor:
    out = net(obs.flatten(1))
    return (out[:, :2].abs() * values).sum(1) + out[:, 2]


for step in range(1, 33):
    obs, actions = torch.randn(16, 2, 4), torch.randint(3, (16, 2, 1))
    reward, next_obs = obs[:, :, 0].sum(1), 0.8 * obs + 0.2 * torch.randn(16, 2, 4)
    value = team_value(mixer, agent(obs).gather(2, actions).squeeze(2), obs)
    with torch.no_grad():
        best = target_agent(next_obs).amax(2)
        target = reward + 0.9 * team_value(target_mixer, best, next_obs)  # fault: other-target-never-updated
    loss = F.mse_loss(value, target)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(params, 10.0)
    optimizer.step()
    if step % 4 == 0:
        target_agent.load_state_dict(agent.state_dict())
        source = mixer if FIXED else target_mixer  # fault: other-target-never-updated
        target_mixer.load_state_dict(source.state_dict())  # fault: other-target-never-updated
print("checksum", sum(p.abs().sum().item() for p in params))
