"""An fp16 autoencoder with an optimiser per half; when only the encoder overflows, the decoder steps."""

import sys

import torch
from torch import nn

ALL_OR_NONE = "--fixed" in sys.argv
FULL_RANGE = 400.0

torch.manual_seed(121)
encoder = nn.Sequential(nn.Linear(10, 6), nn.LayerNorm(6), nn.SiLU())
decoder = nn.Linear(6, 10)
# The encoder reads raw sensor counts, so its weights are small and their gradients large.
nn.init.normal_(encoder[0].weight, std=0.2 / FULL_RANGE)
encoder_opt = torch.optim.Adam(encoder.parameters(), lr=1e-5)
decoder_opt = torch.optim.Adam(decoder.parameters(), lr=5e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**14)
weights = [*encoder.parameters(), *decoder.parameters()]


def train_on(counts):
    encoder_opt.zero_grad()
    decoder_opt.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        rebuilt = decoder(encoder(counts))
    loss = nn.functional.mse_loss(rebuilt.float(), counts / FULL_RANGE)
    scaler.scale(loss).backward()  # fault: partial-step
    scaler.unscale_(encoder_opt)
    scaler.unscale_(decoder_opt)
    if not ALL_OR_NONE or all(w.grad.isfinite().all() for w in weights):
        scaler.step(encoder_opt)  # fault: partial-step
        scaler.step(decoder_opt)  # fault: partial-step
    scaler.update()  # fault: partial-step


for readings in FULL_RANGE * torch.rand(34, 8, 10):
    train_on(readings)

print("checksum", sum(w.double().abs().sum().item() for w in weights))
