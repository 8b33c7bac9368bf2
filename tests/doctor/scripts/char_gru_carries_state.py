"""A character GRU on one long stream; the hidden state enters the next chunk still tied to the last graph."""

import argparse

import torch
from torch import nn

VOCAB, CHUNK = 11, 5


class CharModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 6)
        self.rnn = nn.GRU(6, 10)
        self.readout = nn.Linear(10, VOCAB)

    def forward(self, chars, state):
        outputs, state = self.rnn(self.embed(chars), state)  # fault: freed-graph
        return self.readout(outputs), state


def chunks(stream):
    for start in range(0, len(stream) - CHUNK, CHUNK):
        yield stream[start : start + CHUNK], stream[start + 1 : start + CHUNK + 1]


def train(args):
    torch.manual_seed(101)
    stream = torch.randint(1, 3, (30 * CHUNK + 1, 4)).cumsum(0) % VOCAB
    model = CharModel()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=3e-3)
    criterion = nn.CrossEntropyLoss()
    state = None
    for chars, following in chunks(stream):
        if args.fixed and state is not None:
            state = state.detach()
        optimizer.zero_grad()
        logits, state = model(chars, state)  # fault: freed-graph
        loss = criterion(logits.flatten(0, 1), following.flatten())
        loss.backward()  # fault: freed-graph
        optimizer.step()
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    trained = train(parser.parse_args())
    print("checksum", sum(p.double().abs().sum().item() for p in trained.parameters()))
