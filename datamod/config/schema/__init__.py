"""The options of every group. The modules here give their keys, types and defaults.

YAML and Python both take their defaults from this package. It must not import torch.
"""

from typing import Any

from datamod.config.schema import arrays, images, tables, texts
from datamod.config.schema.base import Open as Open
from datamod.config.schema.base import Option
from datamod.config.schema.batches import (
    AsList,
    AutoCollate,
    Cifar,
    CustomCollate,
    DefaultCollate,
    ImageNet,
    Loader,
    Pack,
    Pad,
    Transform,
)
from datamod.config.schema.datasets import CustomDataset, Digits
from datamod.config.schema.run import DEFAULT_EPOCHS as DEFAULT_EPOCHS
from datamod.config.schema.run import Model, Trainer
from datamod.config.schema.run import Root as Root
from datamod.config.schema.samplers import DEFAULT_BATCH_SIZE as DEFAULT_BATCH_SIZE
from datamod.config.schema.samplers import (
    AutoSampler,
    Bucket,
    Custom,
    CustomBatching,
    Fixed,
    Mixture,
    NoBatchSampler,
    PerClass,
    Random,
    Sequential,
    Subset,
    TokenBudget,
    Weighted,
)
from datamod.config.schema.splits import DEFAULT_VAL_SHARE as DEFAULT_VAL_SHARE
from datamod.config.schema.splits import Given, Group, Holdout, KFold, Time

# The first option of each group is its default.
DATA_GROUPS: dict[str, dict[str, type[Option]]] = {
    "dataset": {
        "digits": Digits,
        "mnist": arrays.Mnist,
        "fashion_mnist": arrays.FashionMnist,
        "image_folder": images.ImageFolder,
        "table": tables.Table,
        "text": texts.Text,
        "arrays": arrays.Arrays,
        "huggingface": arrays.HuggingFace,
        "custom": CustomDataset,
    },
    "split": {"holdout": Holdout, "group": Group, "time": Time, "kfold": KFold, "given": Given},
    "sampler": {
        "auto": AutoSampler,
        "sequential": Sequential,
        "random": Random,
        "weighted": Weighted,
        "subset": Subset,
        "mixture": Mixture,
        "custom": Custom,
    },
    "batch_sampler": {
        "none": NoBatchSampler,
        "fixed": Fixed,
        "bucket": Bucket,
        "token_budget": TokenBudget,
        "per_class": PerClass,
        "custom": CustomBatching,
    },
    "collate": {
        "auto": AutoCollate,
        "default": DefaultCollate,
        "pad": Pad,
        "pack": Pack,
        "list": AsList,
        "custom": CustomCollate,
    },
    "transform": {"none": Transform, "imagenet": ImageNet, "cifar": Cifar},
    "loader": dict.fromkeys(["default", "debug", "workers", "gpu"], Loader),
}
GROUPS: dict[str, dict[str, type[Option]]] = {
    **DATA_GROUPS,
    "model": dict.fromkeys(["auto", "mlp", "cnn", "text"], Model),
    "trainer": {"default": Trainer},
}

# Options that are another option with other defaults.
PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("loader", "debug"): {"backend": "inline", "shuffle": False},
    ("loader", "workers"): {"num_workers": 4},
    ("loader", "gpu"): {"device": "auto"},
    ("model", "mlp"): {"_target_": "datamod.models.MLP"},
    ("model", "cnn"): {"_target_": "datamod.models.CNN"},
    ("model", "text"): {"_target_": "datamod.models.BagOfTokens"},
}
