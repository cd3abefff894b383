"""Tests before training that a transformers model keeps packed samples from seeing each other."""

from contextlib import ExitStack

import torch
from torch import nn

from datamod.aliases import Batch
from datamod.collate.packs import sample_bounds
from datamod.errors import ConfigError

# Token ids of a test pack: its first sample, a replacement for that sample, and its second.
_FIRST, _OTHER, _SECOND = [5, 6, 7, 8, 9, 10, 5], [9, 10, 5, 6, 7, 8, 9], [7, 8, 6, 10, 9]
_PACKED = [*range(len(_FIRST)), *range(len(_SECOND))]  # position_ids
_UNPACKED = list(range(len(_PACKED)))


def require_samples_apart(
    network: nn.Module, device: torch.device, name: str, positions: torch.Tensor | None = None
) -> None:
    """Refuses a model that takes position_ids, but lets a sample see those before it.

    `positions` are a real batch's position_ids. The test gives its own the same axes before [B, T].
    """
    axes = tuple(getattr(positions, "shape", ())[:-2])
    with torch.inference_mode(False):
        packed, unpacked = (
            torch.tensor([each], device=device).repeat(*axes, 1, 1) for each in (_PACKED, _UNPACKED)
        )
    if isinstance(network, nn.parallel.DistributedDataParallel):
        network = network.module  # the wrapper would wait for the weights' gradients
    was_training = network.training
    network.eval()
    if _is_sharded(network):  # a backward pass that skips the weights would break sharding hooks
        leaks = _effect(network, packed) > 0
    else:  # token ids can also leak with no gradient, as in hashed n-gram embeddings
        leaks = _gradient_crosses(network, packed) or (
            _effect(network, packed) > _effect(network, unpacked) / 10
        )
    network.train(was_training)
    if leaks:
        raise ConfigError(
            f"{name} lets the samples of a pack attend to each other, or carries a state from one "
            "to the next.\nRemove dataset.pack or collate=pack; batch_sampler=bucket also saves "
            "padding."
        )


def _is_sharded(network: nn.Module) -> bool:
    packages = {kind.__module__ for module in network.modules() for kind in type(module).__mro__}
    is_wrapped = any(name.startswith(("torch.distributed.fsdp", "deepspeed")) for name in packages)
    return is_wrapped or any(hasattr(weights, "ds_id") for weights in network.parameters())


@torch.inference_mode(False)
@torch.enable_grad()
def _gradient_crosses(network: nn.Module, positions: torch.Tensor) -> bool:
    """Returns whether the second sample's logits have a gradient at the first one's embeddings.

    With no path between them the gradient is exactly zero, in any precision and with any kernel.
    """
    probes = []

    def add_probe(module: nn.Module, inputs: object, embeddings: torch.Tensor) -> torch.Tensor:
        if embeddings.shape[:2] != (1, len(_PACKED)):
            return embeddings
        probes.append(torch.zeros_like(embeddings, requires_grad=True))
        return embeddings + probes[-1]

    with ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(add_probe))
        logits = _second_logits(network, _FIRST, positions)
    if not probes:
        return False
    gradients = torch.autograd.grad(logits.amax(-1).sum(), probes, materialize_grads=True)
    return any((gradient[0, : len(_FIRST)].abs() > 0).any() for gradient in gradients)


@torch.no_grad()
def _effect(network: nn.Module, positions: torch.Tensor) -> float:
    """Returns how much the second sample's logits change when the first sample is replaced.

    In a mixture of experts, rounding depends on how the other tokens are routed. So in both passes,
    the experts get the same inputs at the first sample's positions.
    """
    first_inputs: dict[nn.Module, tuple[Batch, ...]] = {}

    def pin(experts: nn.Module, inputs: tuple[Batch, ...]) -> tuple[Batch, ...]:
        return tuple(
            torch.cat([then[: len(_FIRST)], now[len(_FIRST) :]])
            if isinstance(now, torch.Tensor) and now.shape[:1] == (len(_PACKED),)
            else now
            for then, now in zip(first_inputs.setdefault(experts, inputs), inputs)
        )

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if name.endswith(".experts"):
                hooks.enter_context(module.register_forward_pre_hook(pin))
        one, other = (_second_logits(network, ids, positions) for ids in (_FIRST, _OTHER))
    return float((one - other).abs().max())


def _second_logits(network: nn.Module, first: list[int], positions: torch.Tensor) -> torch.Tensor:
    ids = torch.tensor([first + _SECOND], device=positions.device)
    bounds = sample_bounds(positions.flatten()[: ids.shape[1]])
    output = network(input_ids=ids, position_ids=positions, use_cache=False, **bounds)
    return output.logits[0, len(first) :]
