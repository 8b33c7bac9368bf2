"""A Lightning classifier in bf16 with accumulation, clipping, a per-step schedule and validation."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(7, 12), nn.ReLU(), nn.Dropout(0.1), nn.Linear(12, 3))
        self.criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 0.5]))

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.layers(x)
        loss = self.criterion(logits, y) + 1e-3 * logits.logsumexp(1).square().mean()
        self.log_dict({"loss": loss, "accuracy": (logits.argmax(1) == y).float().mean()}, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.criterion(self.layers(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=30)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def loader(size):
    x = torch.randn(size, 7)
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), batch_size=4)


torch.manual_seed(211)
classifier = Classifier()
L.Trainer(
    accelerator="cpu",
    precision="bf16-mixed",
    max_epochs=3,
    accumulate_grad_batches=2,
    gradient_clip_val=0.5,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(classifier, loader(76), loader(8))
print("checksum", sum(p.double().abs().sum().item() for p in classifier.parameters()))
