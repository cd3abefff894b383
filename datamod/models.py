"""Small reference models, for trying a data set-up end to end."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from datamod.aliases import Batch
from datamod.collate import Packed, Padded
from datamod.errors import ConfigError, require_count

__all__ = ["CNN", "MLP", "AudioCNN", "BagOfTokens", "UNet", "auto"]

_CATEGORY_WIDTH = 8
_FRAME = 512  # samples of audio in one spectrum


def auto(
    info: Any = None,
    in_features: int | None = None,
    out_features: int = 1,
    hidden: int = 256,
    dropout: float = 0.1,
) -> nn.Module:
    """Returns a CNN, a U-Net or a bag of tokens if the data suits one, and otherwise an MLP.

    Args:
        info: the description of the data.
        in_features: the number of values in a sample, for the MLP.
        out_features: the number of outputs.
        hidden: the width of the hidden layer.
        dropout: the dropout probability.
    """
    kind = getattr(info, "kind", None)
    if kind == "image":
        return CNN(info.input_shape[0], out_features, hidden, dropout)
    if kind == "audio":
        return AudioCNN(out_features, hidden, dropout)
    if kind == "segmentation":
        return UNet(info.input_shape[0], out_features, hidden, dropout)
    if kind == "detection":
        raise ConfigError(
            "There is no small model for boxes.\nName a LightningModule with model._target_; "
            "examples/detection.py has one."
        )
    if kind == "text" and (info.input, info.label, info.classes) == ("input_ids", "labels", None):
        raise ConfigError(
            "There is no small model for input_ids and their labels.\n"
            "Add model=causal_lm model.pretrained=NAME, or name your own with model._target_."
        )
    if kind in ("text", "windows"):
        sizes = info.vocab_size, out_features, hidden, dropout
        return BagOfTokens(*sizes, pad_id=info.pad_id, pools=kind == "text")
    if in_features is None:
        raise ConfigError(
            "The MLP needs in_features, which the data does not give: its fields have the shapes "
            f"{getattr(info, 'shapes', {})}.\nSet model.in_features, or choose another model."
        )
    return MLP(in_features, out_features, hidden, dropout, getattr(info, "categories", ()))


class MLP(nn.Module):
    """A network with one hidden layer, for flattened samples or tables. uint8 is read as 0 to 1.

    Args:
        in_features: the number of values in a sample, or of a table's numeric columns.
        out_features: the number of outputs.
        hidden: the width of the hidden layer.
        dropout: the dropout probability.
        categories: the number of codes in each categorical column.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden: int = 256,
        dropout: float = 0.1,
        categories: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.embeddings = nn.ModuleList(_embedding(n, _CATEGORY_WIDTH) for n in categories)
        width = in_features + _CATEGORY_WIDTH * len(categories)
        self.layers = _head(width, hidden, dropout, out_features)

    def forward(self, inputs: Batch) -> torch.Tensor:
        dtype = self.layers[0].weight.dtype
        if isinstance(inputs, Mapping) and inputs.keys() == {"numeric", "categorical"}:
            codes = inputs["categorical"].unbind(1)
            vectors = [embed(column) for embed, column in zip(self.embeddings, codes)]
            return self.layers(torch.cat([inputs["numeric"].to(dtype), *vectors], 1))
        return self.layers(_as_floats("MLP", inputs, dtype).reshape(len(inputs), -1))


class CNN(nn.Module):
    """Two convolutions and one hidden layer, for images of any size. uint8 is read as 0 to 1.

    Args:
        channels: the images' channels.
        out_features: the number of outputs.
        hidden: the width of the hidden layer.
        dropout: the dropout probability.
    """

    def __init__(
        self, channels: int, out_features: int, hidden: int = 256, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(channels, 16, 5, stride=2, padding=2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            _AveragePool(7),
            nn.Flatten(),
        )
        self.layers = _head(32 * 7 * 7, hidden, dropout, out_features)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.layers(
            self.convolutions(_as_floats("CNN", images, self.layers[0].weight.dtype))
        )


class _AveragePool(nn.Module):
    """AdaptiveAvgPool2d as two matrix products, because Apple's MPS rejects it at most sizes."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        rows, columns = (self._weights(length, features) for length in features.shape[-2:])
        return rows @ features @ columns.T

    def _weights(self, length: int, like: torch.Tensor) -> torch.Tensor:
        """Weights [size, length] that average the input positions under each output cell."""
        cells = torch.arange(self.size, device=like.device)[:, None] * length
        places = torch.arange(length, device=like.device) * self.size
        overlaps = ((places < cells + length) & (cells < places + self.size)).to(like.dtype)
        return overlaps / overlaps.sum(1, keepdim=True)


class AudioCNN(nn.Module):
    """A convolution over spectrograms of audio [batch, channels, time], and one hidden layer.

    It max-pools over time. Silence gives no activation, so zero padding at the end changes nothing.

    Args:
        out_features: the number of outputs.
        hidden: the width of the hidden layer.
        dropout: the dropout probability.
    """

    def __init__(self, out_features: int, hidden: int = 256, dropout: float = 0.1) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(_FRAME // 2 + 1, 64, 5, padding=4, bias=False)
        self.layers = _head(64, hidden, dropout, out_features)

    def forward(self, audio: torch.Tensor | Padded) -> torch.Tensor:
        audio = audio.values if isinstance(audio, Padded) else audio
        if (audio := _as_floats("AudioCNN", audio, torch.float32)).ndim != 3:
            raise ConfigError(
                "The AudioCNN takes waveforms [batch, channels, time], but the input has the shape "
                f"{list(audio.shape)}.\nName your own model with model._target_."
            )
        window = torch.hann_window(_FRAME, dtype=audio.dtype, device=audio.device)
        spectra = nn.functional.pad(audio.mean(1), (0, _FRAME)).stft(
            _FRAME, _FRAME // 2, window=window, center=False, return_complex=True
        )
        loudness = spectra.abs().log1p().to(self.convolution.weight.dtype)
        return self.layers(self.convolution(loudness).relu().amax(2))


class UNet(nn.Module):
    """A U-Net that gives outputs for each pixel of an image of any size. uint8 is read as 0 to 1.

    Args:
        channels: the images' channels.
        out_features: the number of outputs.
        hidden: four times the channels at the coarsest of its three levels.
        dropout: the dropout probability.
    """

    def __init__(
        self, channels: int, out_features: int, hidden: int = 256, dropout: float = 0.1
    ) -> None:
        super().__init__()
        _check(hidden, dropout)
        widths = [max(hidden // share, 2) for share in (16, 8, 4)]
        self.down = nn.ModuleList(map(_stage, [channels, *widths], widths, [2] * 3))
        joined = [fine + coarse for fine, coarse in pairwise(widths)]
        self.up = nn.ModuleList(map(_stage, joined, widths, [1] * 2))
        self.dropout, self.last = nn.Dropout2d(dropout), nn.Conv2d(widths[0], out_features, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        levels = [_as_floats("U-Net", images, self.last.weight.dtype)]
        for stage in self.down:
            levels.append(stage(levels[-1]))
        features = self.dropout(levels.pop())
        for stage in reversed(self.up):
            finer = levels.pop()
            features = stage(torch.cat([finer, _as_large(features, finer)], 1))
        return _as_large(self.last(features), images)


def _stage(before: int, after: int, stride: int) -> nn.Module:
    # GroupNorm, because BatchNorm's results would depend on the batch size and the number of ranks.
    return nn.Sequential(
        *(nn.Conv2d(before, after, 3, stride, padding=1), nn.GroupNorm(1, after), nn.ReLU()),
        *(nn.Conv2d(after, after, 3, padding=1), nn.GroupNorm(1, after), nn.ReLU()),
    )


def _as_large(features: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return nn.functional.interpolate(features, other.shape[2:], mode="bilinear")


class BagOfTokens(nn.Module):
    """One hidden layer on the mean of each text's token vectors, without the padding.

    Args:
        vocab_size: the number of token ids.
        out_features: the number of outputs.
        hidden: the width of the hidden layer.
        dropout: the dropout probability.
        pad_id: the padding's id, for a batch that has neither a mask nor offsets.
        pools: False gives outputs for each token, as a language model needs.
    """

    def __init__(
        self,
        vocab_size: int,
        out_features: int,
        hidden: int = 256,
        dropout: float = 0.1,
        pad_id: int | None = 0,
        pools: bool = True,
    ) -> None:
        super().__init__()
        self.pad_id, self.pools, width = pad_id, pools, 64
        self.embedding = _embedding(vocab_size, width)
        self.layers = _head(width, hidden, dropout, out_features)

    def forward(self, tokens: Batch) -> torch.Tensor:
        if not self.pools:
            ids = tokens.values if isinstance(tokens, Padded) else tokens
            return self.layers(self.embedding(ids.long()))
        if isinstance(tokens, Packed):
            ids, starts = tokens.values, tokens.offsets[:-1]
        else:
            ids, real = tokens[:2] if isinstance(tokens, Padded) else (tokens, None)
            if real is None:
                real = ids != (-1 if self.pad_id is None else self.pad_id)
            ids, starts = ids[real], real.sum(1).cumsum(0) - real.sum(1)
        means = nn.functional.embedding_bag(ids.long(), self.embedding.weight, starts.long())
        return self.layers(means)


def _check(hidden: int, dropout: float) -> None:
    require_count("model.hidden", hidden)
    if not 0 <= dropout < 1:
        raise ConfigError(f"model.dropout={dropout} must be from 0 to below 1.")


def _head(width: int, hidden: int, dropout: float, out_features: int) -> Any:
    _check(hidden, dropout)
    return nn.Sequential(
        nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, out_features)
    )


def _embedding(count: int, width: int) -> nn.Embedding:
    # Small initial weights, so that an id that training never sees has almost no effect.
    return nn.Embedding.from_pretrained(torch.randn(count, width) * 0.02, freeze=False)


def _as_floats(model: str, inputs: Batch, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(inputs, list | tuple) and all(isinstance(each, str) for each in inputs):
        raise ConfigError(
            f"The {model} takes numbers, but the batch's input is text.\nFor files, set "
            "dataset.tokenizer; or learn a vocabulary with 'dataset.fields={TEXT:text,LABEL:label}'"
            ", giving your columns' names; or leave the text out with dataset.drop. A dataset of "
            "your own must return token ids."
        )
    if not isinstance(inputs, torch.Tensor):
        raise ConfigError(
            f"The {model} takes one tensor, but the batch's input is a {type(inputs).__name__}.\n"
            "Return arrays from the dataset, choose a field with dataset.input, or name your "
            "own model with model._target_."
        )
    return inputs.to(dtype) / 255 if inputs.dtype == torch.uint8 else inputs.to(dtype)
