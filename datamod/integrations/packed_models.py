"""Trying whether a transformers model can be given packs."""

from typing import Any

import torch

from datamod.collate.packs import sample_bounds
from datamod.errors import ConfigError


@torch.no_grad()
def require_samples_apart(network: Any, device: torch.device, name: str) -> None:
    """Some models take position_ids, and still let a sample see those before it."""

    def leak(positions: list[int]) -> torch.Tensor:
        places = torch.tensor([positions], device=device)
        layout = {"position_ids": places, "use_cache": False, **sample_bounds(places)}
        rows = torch.tensor([[[5, 6, 7, 8]], [[9, 10, 7, 8]]], device=device)
        one, other = (network(input_ids=ids, **layout).logits for ids in rows)
        return (one - other)[0, 2:].abs().max()

    was_training = network.training
    network.eval()
    keeps_apart = leak([0, 1, 0, 1]) <= leak([0, 1, 2, 3]) / 10
    network.train(was_training)
    if not keeps_apart:
        raise ConfigError(
            f"{name} lets the samples of a pack attend to each other.\n"
            "Remove dataset.pack or collate=pack; batch_sampler=bucket also saves padding."
        )
