"""datamod's loader in a plain PyTorch loop that can stop at any step and go on from there.

python plain_loop.py --steps 40
python plain_loop.py --steps 100   # ends with the weights of a run that never stopped
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits

from datamod import DataLoader


def train(steps, checkpoint):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    dataset = torch.utils.data.TensorDataset(images.float() / 16, labels)
    loader = DataLoader(dataset, batch_size=64, shuffle=True, seed=0)
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 10)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    print(f"Starting at step {step}")

    while step < steps:
        for inputs, targets in loader:  # the rest of the saved epoch, and then whole ones
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            if (step := step + 1) == steps:
                break

    draft = checkpoint.with_suffix(".tmp")
    torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, draft)
    draft.replace(checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path, default=Path("loop.pt"))
    train(**vars(parser.parse_args()))
