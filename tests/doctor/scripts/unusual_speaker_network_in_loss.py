"""A speech enhancer scored by a fixed speaker network, which is in eval mode but was never frozen."""

import torch
from torch import nn


class SpeakerSimilarity(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedder = nn.Sequential(nn.Conv1d(1, 4, 5, 2), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten())
        self.eval()

    def forward(self, enhanced, clean):
        with torch.no_grad():
            reference = self.embedder(clean)
        return 1 - torch.cosine_similarity(self.embedder(enhanced), reference).mean()


def main():
    torch.manual_seed(304)
    enhancer = nn.Sequential(nn.Conv1d(1, 4, 3, padding=1), nn.PReLU(), nn.Conv1d(4, 1, 3, padding=1))
    similarity = SpeakerSimilarity()
    optimizer = torch.optim.Adam(enhancer.parameters(), lr=5e-3)
    for pitch in torch.rand(30, 3, 1, 1):
        clean = torch.sin(pitch * torch.arange(16))
        enhanced = enhancer(clean + 0.3 * torch.randn_like(clean))
        loss = nn.functional.l1_loss(enhanced, clean) + 0.5 * similarity(enhanced, clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print("checksum", sum(p.double().abs().sum().item() for p in enhancer.parameters()))


if __name__ == "__main__":
    main()
