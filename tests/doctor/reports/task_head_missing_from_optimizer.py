"""The mechanism of https://github.com/huggingface/pytorch-openai-transformer-lm/pull/6,
rebuilt. Correct with --fixed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)
embed, mixer = nn.Embedding(12, 16), nn.GRU(16, 16, batch_first=True)
body = nn.ModuleList([embed, mixer])
task_head = nn.Linear(16, 2)  # fault: optimizer-coverage
everything = nn.ModuleList([body, task_head])
opt = torch.optim.Adam((everything if FIXED else body).parameters(), lr=1e-2)  # fault: optimizer-coverage
for _ in range(30):
    tokens = (torch.randint(12, (16, 1)) + torch.arange(5)) % 12
    states, _last = mixer(embed(tokens))
    next_word = F.linear(states[:, :-1], embed.weight)
    lm_loss = F.cross_entropy(next_word.transpose(1, 2), tokens[:, 1:])
    task_loss = F.cross_entropy(task_head(states[:, -1]), tokens[:, 0] % 2)
    (task_loss + 0.5 * lm_loss).backward()  # fault: optimizer-coverage
    opt.step()  # fault: optimizer-coverage
    opt.zero_grad()
print("checksum", sum(p.detach().double().abs().sum().item() for p in everything.parameters()))
