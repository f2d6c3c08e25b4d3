"""Trains a small transformer to reverse a row of digits. The loss, its gradient and AdamW are compiled.

python examples/train.py
"""

import argparse

import torch
from torch import nn

DIGITS, LENGTH, WIDTH = 10, 12, 64


class Reverser(nn.Module):
    def __init__(self):
        super().__init__()
        self.digits = nn.Embedding(DIGITS, WIDTH)
        self.places = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.1, batch_first=True)
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, rows):
        logits = self.head(self.layer(self.digits(rows) + self.places))
        return nn.functional.cross_entropy(logits.flatten(0, 1), rows.flip(1).flatten())


def train(steps):
    """Yields the loss of each step."""
    torch.manual_seed(0)
    model = Reverser()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loss_of, update = torch.compile(model, backend="tolk"), torch.compile(optimizer.step, backend="tolk")
    for _ in range(steps):
        loss = loss_of(torch.randint(DIGITS, (64, LENGTH)))
        loss.backward()
        update()
        optimizer.zero_grad()
        yield loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    for step, loss in enumerate(train(parser.parse_args().steps)):
        if step % 20 == 0:
            print(f"step {step:4}  loss {loss:.4f}")
