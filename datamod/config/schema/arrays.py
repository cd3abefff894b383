"""The keys of datasets that come as arrays, or from Hugging Face."""

from dataclasses import dataclass

from datamod.config.schema.base import Files


@dataclass
class Mnist(Files):
    """70,000 handwritten digits of 28×28; downloaded if absent."""


@dataclass
class FashionMnist(Mnist):
    """70,000 pictures of clothes of 28×28; downloaded if absent."""


@dataclass
class Arrays(Files):
    """Arrays in .npy, .npz, safetensors or .pt files."""


@dataclass
class HuggingFace(Files):
    """A Hugging Face dataset, by name or from disk."""
