"""Segmentation in Lightning with BCE plus Dice; Dice is taken on thresholded masks and trains nothing."""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn


def dice(predicted, truth):
    overlap = (predicted * truth).sum()  # fault: dead-loss-term
    return (2 * overlap + 1) / (predicted.sum() + truth.sum() + 1)  # fault: dead-loss-term


class Segmenter(L.LightningModule):
    def __init__(self, soft_dice):
        super().__init__()
        self.soft_dice = soft_dice
        self.net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))

    def training_step(self, batch, _):
        scans, truth = batch
        logits = self.net(scans)
        masks = logits.sigmoid()
        if not self.soft_dice:
            masks = (masks > 0.5).float()  # fault: dead-loss-term
        dice_loss = 1 - dice(masks, truth)  # fault: dead-loss-term
        loss = F.binary_cross_entropy_with_logits(logits, truth) + dice_loss  # fault: dead-loss-term
        self.log("dice_loss", dice_loss)
        return {"loss": loss}  # fault: dead-loss-term

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def cli():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    torch.manual_seed(118)
    truth = (torch.rand(60, 1, 6, 6) > 0.7).float()
    scans = torch.utils.data.TensorDataset(truth + 0.5 * torch.randn_like(truth), truth)
    model = Segmenter(soft_dice=parser.parse_args().fixed)
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = L.Trainer(accelerator="cpu", max_steps=30, enable_model_summary=False, **off)
    trainer.fit(model, torch.utils.data.DataLoader(scans, batch_size=2))
    print("checksum", sum(p.double().abs().sum().item() for p in model.parameters()))


if __name__ == "__main__":
    cli()
