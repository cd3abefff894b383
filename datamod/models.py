"""Small reference models, for trying a data set-up end to end."""

import torch
from torch import nn

from datamod.errors import ConfigError, require_count

__all__ = ["MLP"]


class MLP(nn.Module):
    """Flattens each sample, and passes it through one hidden layer. uint8 is read as 0 to 1."""

    def __init__(
        self, in_features: int, out_features: int, hidden: int = 256, dropout: float = 0.1
    ) -> None:
        super().__init__()
        require_count("model.hidden", hidden)
        if not 0 <= dropout < 1:
            raise ConfigError(f"model.dropout={dropout} must be from 0 to below 1.")
        self.layers = nn.Sequential(
            nn.Linear(in_features, hidden),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(hidden, out_features),
        )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if not isinstance(inputs, torch.Tensor):
            raise ConfigError(
                f"The MLP takes one tensor, but the batch's input is a {type(inputs).__name__}.\n"
                "Return arrays from the dataset, choose a field with dataset.input, or name your "
                "own model with model._target_."
            )
        values = inputs.reshape(len(inputs), -1).to(next(self.parameters()).dtype)
        return self.layers(values / 255 if inputs.dtype == torch.uint8 else values)
