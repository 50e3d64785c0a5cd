"""Trains a classifier of scikit-learn's handwritten digits on two workers, and kills one of them.

    python examples/train_digits.py

The run goes on from its last checkpoint. The accuracy at the end is on digits that it never saw.
It needs the `train` extra and scikit-learn.
"""

import os
import signal
import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mesh import train
from mesh.train.torch import TorchTrainer, prepare_data_loader, prepare_model

EPOCHS, FATAL_EPOCH = 20, 8


def classifier():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def load(checkpoint):
    with checkpoint.as_directory() as folder:
        return torch.load(Path(folder, "state.pt"))


def train_loop(config):
    rank = train.get_context().get_world_rank()
    torch.manual_seed(0)
    model, first_epoch = classifier(), 0
    optimiser = torch.optim.Adam(model.parameters(), lr=0.005)
    if resumed := train.get_checkpoint():
        state = load(resumed)
        model.load_state_dict(state["model"])
        optimiser.load_state_dict(state["optimiser"])
        first_epoch = state["epoch"] + 1
    parallel = prepare_model(model)
    loader = prepare_data_loader(DataLoader(config["digits"], batch_size=32, shuffle=True))

    for epoch in range(first_epoch, EPOCHS):
        loader.sampler.set_epoch(epoch)
        losses = []
        for images, labels in loader:
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(parallel(images), labels)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
            if (rank, epoch) == (1, FATAL_EPOCH) and not resumed:
                os.kill(os.getpid(), signal.SIGKILL)
        with tempfile.TemporaryDirectory() as folder:
            if rank == 0:
                state = {"model": model.state_dict(), "optimiser": optimiser.state_dict()}
                torch.save(state | {"epoch": epoch}, Path(folder, "state.pt"))
            metrics = {"epoch": epoch, "loss": sum(losses) / len(losses)}
            train.report(metrics, train.Checkpoint.from_directory(folder))


def main(storage):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, unseen, labels, answers = train_test_split(images.float() / 16, labels, random_state=0)
    result = TorchTrainer(
        train_loop,
        train_loop_config={"digits": TensorDataset(images, labels)},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(
            name="digits",
            storage_path=storage,
            failure_config=train.FailureConfig(max_failures=1),
            checkpoint_config=train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()

    model = classifier()
    model.load_state_dict(load(result.checkpoint)["model"])
    accuracy = (model(unseen).argmax(dim=1) == answers).float().mean()
    print(f"Accuracy on {len(unseen)} unseen digits: {accuracy:.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
