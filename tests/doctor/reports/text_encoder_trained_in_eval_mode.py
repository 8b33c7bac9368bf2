"""The mechanism of https://github.com/huggingface/diffusers/pull/1012, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)


def pretrained(*layers: nn.Module) -> nn.Module:
    """Like a model hub's loader, hand the network over ready for inference."""
    return nn.Sequential(*layers).eval()  # fault: wrong-mode


text_encoder = pretrained(nn.Embedding(10, 8), nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.1), nn.Linear(8, 4))
unet = pretrained(nn.Linear(11, 24), nn.SiLU(), nn.Linear(24, 6))
opt = torch.optim.AdamW([*unet.parameters(), *text_encoder.parameters()], lr=5e-3)
subjects = torch.randn(10, 6)

for _epoch in range(3):
    unet.train()  # fault: wrong-mode
    if FIXED:
        text_encoder.train()
    for _ in range(10):
        prompt, t, noise = torch.randint(10, (16,)), torch.rand(16, 1), torch.randn(16, 6)
        noisy = (1 - t).sqrt() * subjects[prompt] + t.sqrt() * noise
        context = text_encoder(prompt)  # fault: wrong-mode
        loss = F.mse_loss(unet(torch.cat([noisy, t, context], 1)), noise)
        loss.backward()  # fault: wrong-mode
        opt.step()  # fault: wrong-mode
        opt.zero_grad()

weights = nn.ModuleList([text_encoder, unet]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
