"""The mechanism of https://github.com/labmlai/annotated_deep_learning_paper_implementations/issues/66,
rebuilt. Correct with --fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
teacher = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4)).eval().requires_grad_(False)
student = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))
opt = torch.optim.Adam(student.parameters(), lr=1e-2)
divergence = nn.KLDivLoss(reduction="batchmean", log_target=True)
HEAT = 4.0
for _ in range(30):
    x = torch.randn(32, 8)
    with torch.no_grad():
        big = teacher(x)
    small = student(x)
    wanted = F.log_softmax(big / HEAT, dim=-1)
    guessed = F.log_softmax((small if FIXED else big) / HEAT, dim=-1)  # fault: dead-loss-term
    soft = divergence(guessed, wanted)  # fault: dead-loss-term
    hard = F.cross_entropy(small, x[:, :4].argmax(-1))
    loss = HEAT**2 * soft + 0.5 * hard  # fault: dead-loss-term
    loss.backward()  # fault: dead-loss-term
    opt.step()
    opt.zero_grad()
print("checksum", sum(p.detach().double().abs().sum().item() for p in student.parameters()))
