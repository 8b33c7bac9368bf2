"""The mechanism of https://github.com/Lornatang/SRGAN-PyTorch/issues/1, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

EPOCHS = 4
gen = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.PReLU(), nn.Conv2d(8, 4, 1), nn.PixelShuffle(2))
critic = nn.Sequential(nn.Conv2d(1, 4, 3, stride=2), nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 3))
opt_g = torch.optim.Adam(gen.parameters(), lr=5e-3)
opt_d = torch.optim.Adam(critic.parameters(), lr=5e-3)
sched_g = torch.optim.lr_scheduler.StepLR(opt_g, EPOCHS // 2, 0.1)  # fault: other-scheduler-per-batch
sched_d = torch.optim.lr_scheduler.StepLR(opt_d, EPOCHS // 2, 0.1)  # fault: other-scheduler-per-batch

for _epoch in range(EPOCHS):
    for _ in range(8):
        sharp = F.interpolate(torch.rand(4, 1, 3, 3), size=8, mode="bilinear")
        upscaled = gen(F.avg_pool2d(sharp, 2))
        d_loss = F.softplus(-critic(sharp)).mean() + F.softplus(critic(upscaled.detach())).mean()
        opt_d.zero_grad()
        d_loss.backward()
        opt_d.step()  # fault: other-scheduler-per-batch
        g_loss = F.mse_loss(upscaled, sharp) + 1e-3 * F.softplus(-critic(upscaled)).mean()
        opt_g.zero_grad()
        g_loss.backward()
        opt_g.step()  # fault: other-scheduler-per-batch
        if not FIXED:
            sched_d.step()  # fault: other-scheduler-per-batch
            sched_g.step()  # fault: other-scheduler-per-batch
    if FIXED:
        sched_d.step()
        sched_g.step()

weights = nn.ModuleList([gen, critic]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
