"""An fp16 count model that clips scaled gradients, with its threshold multiplied by the current scale."""

import torch
from torch import nn

MAX_NORM = 0.4


def train(model, visits):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=128.0, growth_interval=8)
    criterion = nn.PoissonNLLLoss()
    for features, counts in visits:
        with torch.autocast("cpu", dtype=torch.float16):
            log_rate = model(features)
        scaler.scale(criterion(log_rate.float(), counts)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM * scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def synthetic_visits(batches):
    for features in torch.randn(batches, 12, 5):
        yield features, torch.poisson((0.5 * features[:, :1] + 0.7).exp())


if __name__ == "__main__":
    torch.manual_seed(307)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
    train(model, synthetic_visits(30))
    print("checksum", sum(p.double().abs().sum().item() for p in model.parameters()))
