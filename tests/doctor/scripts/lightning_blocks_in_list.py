"""A residual MLP in Lightning; its blocks sit in a plain list, so `parameters()` leaves them out."""

import sys

import torch
from lightning import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader


class TabularNet(LightningModule):
    def __init__(self, depth, register):
        super().__init__()
        self.stem = nn.Linear(6, 8)
        blocks = [nn.Linear(8, 8) for _ in range(depth)]  # fault: optimizer-coverage
        self.blocks = nn.ModuleList(blocks) if register else blocks  # fault: optimizer-coverage
        self.head = nn.Linear(8, 1)

    def forward(self, rows):
        h = self.stem(rows)
        for block in self.blocks:
            h = h + block(h.relu())  # fault: optimizer-coverage
        return self.head(h).squeeze(1)

    def training_step(self, rows, batch_idx):
        churned = (rows[:, 0] * rows[:, 1] > 0).float()
        return nn.functional.binary_cross_entropy_with_logits(self(rows), churned)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)  # fault: optimizer-coverage
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


if __name__ == "__main__":
    torch.manual_seed(114)
    model = TabularNet(depth=2, register="--fixed" in sys.argv)
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(torch.randn(120, 6), batch_size=12))  # fault: optimizer-coverage
    layers = nn.ModuleList([model.stem, *model.blocks, model.head])
    print("checksum", sum(p.double().abs().sum().item() for p in layers.parameters()))
