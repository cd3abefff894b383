"""Advises on settings that would make a loader faster, for `inspect` and for training's log."""

import torch

from datamod.aliases import Batch
from datamod.engine.loader import DataLoader
from datamod.pipeline.factory import Factory
from datamod.system.cpus import usable_cpus

_SMALL_BATCH = 64
_DECODED = {"image_folder": "image", "segmentation": "image", "audio_folder": "clip"}


def speed_advice(factory: Factory, loader: DataLoader[Batch]) -> list[str]:
    """Returns lines of advice, the likeliest to help first. Each starts with an override."""
    settings, route = factory.settings, loader.route()
    option, cpus, advice = settings.loader, usable_cpus(), []
    # "Gathering" indexes arrays for a whole batch at once; "inline" means without workers.
    gathers, is_inline = route.obstacle is None, route.backend == "inline"
    transforms = factory.stages("train")
    if (what := _DECODED.get(settings.dataset.name)) and not settings.dataset.cache:
        advice.append(f"dataset.cache=true decodes each {what} once, and not in every epoch.")
    if not gathers or transforms.batch:
        if option.backend == "inline":
            advice.append("loader.backend=auto lets workers read ahead.")
        elif route.undeclared is not None:
            advice.append(
                f"loader.worker_safe=true lets workers read ahead, if {route.undeclared} depends "
                "only on the index, the seed and the epoch, and each process opens its own files."
            )
        elif is_inline and (factory.data.is_stream or option.num_workers == "auto"):
            if route.has_doubts or not route.is_tuned:
                advice.append(f"loader.num_workers={cpus} reads ahead, if the dataset allows it.")
        elif option.num_workers != "auto" and option.num_workers < cpus:
            advice.append(f"loader.num_workers=auto may use up to {cpus} CPUs.")
        if not is_inline and not option.persistent_workers:
            advice.append("loader.persistent_workers=true starts the workers once.")
    if transforms.sample and factory.data.has_arrays:
        advice.append("transform.per=batch keeps the arrays on the fast path, if it takes batches.")
    if torch.cuda.is_available() and option.device is None:
        advice.append("loader=gpu copies batches ahead, and transforms them on the GPU.")
    if gathers and (loader.batch_size or _SMALL_BATCH) < _SMALL_BATCH and not transforms.batch:
        advice.append("loader.batch_size=256 spreads the cost of each batch over more rows.")
    if not gathers and not is_inline and loader.num_workers >= cpus:
        advice.append(
            f"loader.num_workers={2 * cpus} helps if samples wait for a disk or network; "
            "otherwise the dataset needs more CPUs, or less work for each sample."
        )
    if not advice and not gathers:
        advice.append("dataset=arrays, or a sources.ArrayDataset, is read a whole batch at a time.")
    return advice
