"""Small reference models, for trying a data set-up end to end."""

import torch
from torch import nn

__all__ = ["MLP"]


class MLP(nn.Module):
    """Flattens each sample, and passes it through one hidden layer. uint8 is read as 0 to 1."""

    def __init__(
        self, in_features: int, out_features: int, hidden: int = 256, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(in_features, hidden),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(hidden, out_features),
        )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        values = inputs.reshape(len(inputs), -1).to(next(self.parameters()).dtype)
        return self.layers(values / 255 if inputs.dtype == torch.uint8 else values)
