"""The mechanism of https://github.com/saltoricristiano/cosmix-uda/issues/21,
rebuilt. Correct with --fixed."""

import copy
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
student = nn.Sequential(nn.Linear(4, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
teacher = copy.deepcopy(student).requires_grad_(False).eval()  # fault: other-ema-skips-buffers
optimizer = torch.optim.SGD(student.parameters(), lr=0.05, momentum=0.9)

for _step in range(36):
    source, target = torch.randn(48, 4), 1.5 * torch.randn(48, 4) + 1
    with torch.no_grad():
        pseudo_labels = teacher(target).argmax(1)  # fault: other-ema-skips-buffers
    source_logits, target_logits = student(torch.cat([source, target])).chunk(2)
    loss = F.cross_entropy(source_logits, source[:, :3].argmax(1))
    loss = loss + 0.3 * F.cross_entropy(target_logits, pseudo_labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        pairs = zip(teacher.parameters(), student.parameters(), strict=True)  # fault: other-ema-skips-buffers
        for slow, fast in pairs:  # fault: other-ema-skips-buffers
            slow.lerp_(fast, 0.1)  # fault: other-ema-skips-buffers
        if FIXED:
            for slow, fast in zip(teacher.buffers(), student.buffers(), strict=True):
                slow.copy_(slow.lerp(fast, 0.1) if slow.is_floating_point() else fast)
print("checksum", sum(p.abs().sum().item() for p in student.parameters()))
