"""A plain PyTorch script that prints like Keras and saves best.pt: python printing_script.py --lr 0.1"""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--epochs", type=int, default=12)
args = parser.parse_args()

images, labels = load_digits(return_X_y=True)
parts = train_test_split((images / 16).astype("float32"), labels, random_state=0)
x, val_x, y, val_y = map(torch.tensor, parts)
model = nn.Sequential(nn.Linear(64, args.width), nn.ReLU(), nn.Linear(args.width, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
best_loss = float("inf")

for epoch in range(1, args.epochs + 1):
    print(f"Epoch {epoch}/{args.epochs}")
    losses = []
    for batch in torch.randperm(len(x)).split(8):
        loss = nn.functional.cross_entropy(model(x[batch]), y[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        val_loss = nn.functional.cross_entropy(model(val_x), val_y).item()
    steps = len(losses)
    print(f"{steps}/{steps} - 0s - loss: {sum(losses) / steps:.4f} - val_loss: {val_loss:.4f}")
    if val_loss < best_loss:
        print(f"Epoch {epoch}: val_loss improved from {best_loss:.5f} to {val_loss:.5f}, saving to best.pt")
        best_loss = val_loss
        torch.save(model.state_dict(), "best.pt")
