"""The mechanism of https://github.com/lucidrains/audiolm-pytorch/issues/48, rebuilt. Correct with --fixed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "--fixed" in sys.argv
torch.manual_seed(0)

encoder = nn.Conv1d(1, 8, 4, stride=4)
enc_attn = nn.MultiheadAttention(8, 2, bias=False, batch_first=True)
dec_attn = nn.MultiheadAttention(8, 2, bias=False, batch_first=True)
decoder = nn.ConvTranspose1d(8, 1, 4, stride=4)
params = [*encoder.parameters(), *decoder.parameters()]  # fault: optimizer-coverage
if FIXED:
    params += [*enc_attn.parameters(), *dec_attn.parameters()]
opt = torch.optim.Adam(params, lr=5e-3)  # fault: optimizer-coverage

for _ in range(30):
    wave = torch.sin(torch.arange(32) * torch.rand(6, 1, 1) + 6 * torch.rand(6, 1, 1))
    frames = encoder(wave).transpose(1, 2)
    for attn in (enc_attn, dec_attn):
        frames = frames + attn(frames, frames, frames)[0]
    loss = F.mse_loss(decoder(frames.transpose(1, 2)), wave)
    loss.backward()  # fault: optimizer-coverage
    opt.step()  # fault: optimizer-coverage
    opt.zero_grad()

weights = nn.ModuleList([encoder, enc_attn, dec_attn, decoder]).parameters()
print("checksum", sum(p.detach().double().abs().sum().item() for p in weights))
