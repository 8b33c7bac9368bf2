"""An fp16 WGAN with weight clipping and one scaler; on an outlier batch the critic overflows, alone."""

import torch
from torch import nn


def half_precision():
    return torch.autocast("cpu", dtype=torch.float16)


def scaled_update(optimizer, loss, network):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(network.parameters(), 5.0)
    scaler.step(optimizer)
    scaler.update()


torch.manual_seed(210)
generator = nn.Sequential(nn.Linear(3, 10), nn.ReLU(), nn.Linear(10, 4))
critic = nn.Sequential(nn.Linear(4, 10), nn.LeakyReLU(0.2), nn.Linear(10, 1, bias=False))
generator_opt = torch.optim.RMSprop(generator.parameters(), lr=1e-3)
critic_opt = torch.optim.RMSprop(critic.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=4096.0)
returns = torch.randn(32, 8, 4) + 1
returns[[3, 8]] *= 500

for real in returns:
    with half_precision():
        fake = generator(torch.randn(8, 3))
        gap = critic(fake.detach()).float().mean() - critic(real).float().mean()
    scaled_update(critic_opt, gap, critic)
    for p in critic.parameters():
        p.data.clamp_(-0.2, 0.2)

    with half_precision():
        score = critic(fake).float().mean()
    scaled_update(generator_opt, -score, generator)

print("checksum", sum(p.double().abs().sum().item() for m in (generator, critic) for p in m.parameters()))
