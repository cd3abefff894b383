"""The options of every group. The modules here give their keys, types and defaults.

YAML and Python both take their defaults from this package. It must not import torch.
"""

from typing import Any

from datamod.config.schema import arrays, images, tables, texts
from datamod.config.schema.base import OpenOptions as OpenOptions
from datamod.config.schema.base import Options
from datamod.config.schema.batches import (
    AsListOptions,
    AutoCollateOptions,
    CifarOptions,
    CustomCollateOptions,
    DefaultCollateOptions,
    ImageNetOptions,
    LoaderOptions,
    PackOptions,
    PadOptions,
    TransformOptions,
)
from datamod.config.schema.datasets import CustomDatasetOptions, DigitsOptions
from datamod.config.schema.run import DEFAULT_EPOCHS as DEFAULT_EPOCHS
from datamod.config.schema.run import ModelOptions, TrainerOptions
from datamod.config.schema.run import RootOptions as RootOptions
from datamod.config.schema.samplers import DEFAULT_BATCH_SIZE as DEFAULT_BATCH_SIZE
from datamod.config.schema.samplers import (
    AutoSamplerOptions,
    BucketOptions,
    CustomBatchingOptions,
    CustomSamplerOptions,
    FixedOptions,
    MixtureOptions,
    NoBatchSamplerOptions,
    PerClassOptions,
    RandomOptions,
    SequentialOptions,
    SubsetOptions,
    TokenBudgetOptions,
    WeightedOptions,
)
from datamod.config.schema.splits import DEFAULT_VAL_SHARE as DEFAULT_VAL_SHARE
from datamod.config.schema.splits import (
    GivenOptions,
    GroupOptions,
    HoldoutOptions,
    KFoldOptions,
    TimeOptions,
)

# The first option of each group is its default.
DATA_GROUPS: dict[str, dict[str, type[Options]]] = {
    "dataset": {
        "digits": DigitsOptions,
        "mnist": arrays.MnistOptions,
        "fashion_mnist": arrays.FashionMnistOptions,
        "image_folder": images.ImageFolderOptions,
        "table": tables.TableOptions,
        "text": texts.TextOptions,
        "arrays": arrays.ArraysOptions,
        "huggingface": arrays.HuggingFaceOptions,
        "custom": CustomDatasetOptions,
    },
    "split": {
        "holdout": HoldoutOptions,
        "group": GroupOptions,
        "time": TimeOptions,
        "kfold": KFoldOptions,
        "given": GivenOptions,
    },
    "sampler": {
        "auto": AutoSamplerOptions,
        "sequential": SequentialOptions,
        "random": RandomOptions,
        "weighted": WeightedOptions,
        "subset": SubsetOptions,
        "mixture": MixtureOptions,
        "custom": CustomSamplerOptions,
    },
    "batch_sampler": {
        "none": NoBatchSamplerOptions,
        "fixed": FixedOptions,
        "bucket": BucketOptions,
        "token_budget": TokenBudgetOptions,
        "per_class": PerClassOptions,
        "custom": CustomBatchingOptions,
    },
    "collate": {
        "auto": AutoCollateOptions,
        "default": DefaultCollateOptions,
        "pad": PadOptions,
        "pack": PackOptions,
        "list": AsListOptions,
        "custom": CustomCollateOptions,
    },
    "transform": {"none": TransformOptions, "imagenet": ImageNetOptions, "cifar": CifarOptions},
    "loader": dict.fromkeys(["default", "debug", "workers", "gpu"], LoaderOptions),
}
GROUPS: dict[str, dict[str, type[Options]]] = {
    **DATA_GROUPS,
    "model": dict.fromkeys(["auto", "mlp", "cnn", "text"], ModelOptions),
    "trainer": {"default": TrainerOptions},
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
