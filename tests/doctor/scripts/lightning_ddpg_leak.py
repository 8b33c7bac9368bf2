"""One-step DDPG in Lightning; the actor's backward fills the critic, which steps on it in the next batch."""

import sys

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class DDPG(pl.LightningModule):
    def __init__(self, isolate):
        super().__init__()
        self.isolate = isolate
        self.automatic_optimization = False
        self.actor = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1), nn.Tanh())
        self.critic = nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 1))

    def q(self, state, action):
        return self.critic(torch.cat([state, action], dim=1))

    def descend(self, optimizer, loss, network):
        only = {"inputs": list(network.parameters())} if self.isolate else {}
        self.manual_backward(loss, **only)  # fault: cross-loss-leak
        optimizer.step()  # fault: cross-loss-leak
        optimizer.zero_grad()  # fault: cross-loss-leak

    def training_step(self, batch):
        state, action, reward = batch
        actor_opt, critic_opt = self.optimizers()
        value_error = nn.functional.smooth_l1_loss(self.q(state, action), reward)
        self.descend(critic_opt, value_error, self.critic)  # fault: cross-loss-leak
        regret = -self.q(state, self.actor(state)).mean()  # fault: cross-loss-leak
        self.descend(actor_opt, regret, self.actor)  # fault: cross-loss-leak

    def configure_optimizers(self):
        actor_opt = torch.optim.Adam(self.actor.parameters(), lr=1e-3)
        return actor_opt, torch.optim.Adam(self.critic.parameters(), lr=5e-3)


torch.manual_seed(113)
states, actions = torch.randn(240, 3), 2 * torch.rand(240, 1) - 1
replay = TensorDataset(states, actions, -(actions - states[:, :1].tanh()).pow(2))
agent = DDPG(isolate="--fixed" in sys.argv)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = pl.Trainer(accelerator="cpu", max_epochs=1, enable_model_summary=False, **quiet)
trainer.fit(agent, DataLoader(replay, batch_size=8, shuffle=True))
print("checksum", sum(p.double().abs().sum().item() for p in agent.parameters()))
