"""The mechanism of https://github.com/yxuansu/TaCL/issues/11, rebuilt. Correct with --fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


def encoder() -> nn.Module:
    return nn.Sequential(nn.Embedding(21, 16), nn.Dropout(0.1), nn.Linear(16, 16), nn.LayerNorm(16))


student, teacher, word_head = encoder(), encoder(), nn.Linear(16, 20)
teacher.load_state_dict(student.state_dict())
teacher.requires_grad_(False)  # fault: wrong-mode
model = nn.ModuleList([student, teacher, word_head])
opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
model.train()  # fault: wrong-mode
if FIXED:
    teacher.eval()
for _ in range(30):
    tokens = torch.stack([torch.randperm(20)[:6] for _ in range(8)])
    states = student(tokens.masked_fill(torch.rand(8, 6) < 0.15, 20))
    with torch.no_grad():
        anchors = teacher(tokens)  # fault: wrong-mode
    match = F.normalize(states, dim=-1) @ F.normalize(anchors, dim=-1).transpose(1, 2) / 0.1
    contrast = F.cross_entropy(match.flatten(0, 1), torch.arange(6).repeat(8))
    loss = contrast + F.cross_entropy(word_head(states).flatten(0, 1), tokens.flatten())
    loss.backward()  # fault: wrong-mode
    opt.step()
    opt.zero_grad()
print("checksum", sum(p.detach().double().abs().sum().item() for p in model.parameters()))
