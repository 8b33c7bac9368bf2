"""An LSTM with truncated BPTT, tied weights, and a learnt initial state used only where a document starts."""

import torch
from torch import nn


class WordModel(nn.Module):
    def __init__(self, words=12, width=8):
        super().__init__()
        self.start = nn.Parameter(torch.zeros(2, 1, 1, width))
        self.lookup = nn.Embedding(words, width)
        self.drop = nn.Dropout(0.1)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.predict = nn.Linear(width, words)
        self.predict.weight = self.lookup.weight

    def forward(self, words, memory):
        if memory is None:
            memory = tuple(self.start.repeat(1, 1, len(words), 1))
        states, memory = self.lstm(self.drop(self.lookup(words)), memory)
        return self.predict(states).transpose(1, 2), memory


torch.manual_seed(206)
model = WordModel()
sgd = torch.optim.SGD(model.parameters(), lr=0.5)
corpus = torch.randint(1, 4, (5, 3, 25)).cumsum(2) % 12
running = 0.0

for documents in corpus:
    memory = None
    for window in documents.unfold(1, 5, 4).unbind(1):
        scores, memory = model(window[:, :-1], memory)
        loss = nn.functional.cross_entropy(scores, window[:, 1:])
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        sgd.step()
        memory = tuple(part.detach() for part in memory)
        running += loss.detach()

print("checksum", sum(p.double().abs().sum().item() for p in model.parameters()))
