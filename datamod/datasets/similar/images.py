"""Finds near-duplicate images, mirrored or not, by the edges (gradients) of grey thumbnails.

Sums of products of edges stay below 2**24, so float32 gives them exactly on any machine.
"""

import numpy as np
import torch
from PIL import Image

from datamod.aliases import Sample
from datamod.datasets.similar.search import COLUMNS, Clusters, near_pairs
from datamod.indices import Indices, spread
from datamod.randomness.permutations import random_bits

SIDE = 16
_EDGES = 2 * SIDE * (SIDE - 1)
_DISTANCES = 0.015, 0.1  # 1 - correlation: always near below the first, never above the second
_SAMPLED, _RANK, _CLOSER = 512, 8, 6  # see _reach
_MOST_BITS = 50  # that may differ, of a signature's 256. At a distance of 0.1, about 37 do.
_FAINT, _FEWEST_EDGES = 4, 24  # one grey level, and how many edges must reach it
_AT_ONCE = 1 << 11  # images


def as_image(value: Sample) -> Image.Image | None:
    """A sample's value as a picture, if it has the shape of one and is no smaller than `SIDE`."""
    if isinstance(value, Image.Image):
        return as_image(np.asarray(value if value.mode[0] in "IF" else value.convert("RGB")))
    if not isinstance(value, np.ndarray | torch.Tensor) or value.ndim not in (2, 3):
        return None
    if isinstance(value, torch.Tensor):
        value = value.to(torch.uint8 if value.dtype == torch.uint8 else torch.float32, copy=True)
        value = value.numpy(force=True)
    if value.ndim == 2 and (value.dtype == np.uint8 or len(set(value.shape)) == 1):
        value = value[..., None]
    elif value.ndim == 3 and value.shape[0] in (1, 3, 4):
        value = value.transpose(1, 2, 0)
    if value.shape[2:] not in ((1,), (3,), (4,)) or min(value.shape[:2]) < SIDE:
        return None
    if value.dtype != np.uint8:
        value = np.nan_to_num(value.real.astype(np.float64), posinf=0, neginf=0)
        value = ((value - value.min()) * (255 / (np.ptp(value) or 1))).round().astype(np.uint8)
    return Image.fromarray(value[..., 0] if value.shape[2] == 1 else value[..., :3])


def thumbnail(image: Image.Image | None) -> np.ndarray:
    """uint16 [SIDE, SIDE], in quarters of a grey level. Blank if there is no image."""
    if image is None:
        return np.zeros((SIDE, SIDE), np.uint16)
    small = image.convert("L").resize((2 * SIDE, 2 * SIDE), Image.Resampling.BILINEAR)
    pixels = np.asarray(small).astype(np.uint16)
    pixels = pixels[::2] + pixels[1::2]
    return pixels[:, ::2] + pixels[:, 1::2]


def cluster_images(thumbnails: np.ndarray) -> Clusters:
    """The clusters of images, from their `thumbnail`s."""

    def link(rows: Indices) -> tuple[Indices, Indices]:
        edges = np.concatenate([_edges(thumbnails[each]) for each in _chunks(rows)])
        telling = np.flatnonzero(edges.any(1))
        edges = edges[telling]
        return telling, _near(edges)

    weights = random_bits(0, np.arange(SIDE * SIDE))
    flat = thumbnails.reshape(len(thumbnails), -1)
    return Clusters.of(np.concatenate([each @ weights for each in _chunks(flat)]), link)


def _edges(thumbnails: np.ndarray) -> np.ndarray:
    """int8 [N, _EDGES]: the steps down, then those across. All are 0 for a nearly flat image."""
    down, across = (np.diff(thumbnails.astype(np.int32), axis=axis) for axis in (1, 2))
    steps = np.stack([each.reshape(len(thumbnails), -1) for each in (down, across)], 1)
    # Subtract the mean gradient, in which all smooth images agree.
    slopes = np.rint(steps.sum(2, keepdims=True) / steps.shape[2]).astype(np.int32)
    steps = (steps - slopes).reshape(len(steps), -1)
    # The strongest fifth are clipped, so that a shared frame or logo does not decide.
    sizes = np.sort(np.abs(steps), axis=1)
    limit = np.maximum(sizes[:, [_EDGES * 4 // 5]], 3 * _FAINT)
    has_edges = sizes[:, [-_FEWEST_EDGES]] >= _FAINT
    return np.rint(steps.clip(-limit, limit) * has_edges * 127 / limit).astype(np.int8)


def _mirrored(edges: np.ndarray) -> np.ndarray:
    down, across = np.split(edges, 2, axis=1)
    down = down.reshape(-1, SIDE - 1, SIDE)[..., ::-1].reshape(down.shape)
    return np.c_[down, -across.reshape(-1, SIDE, SIDE - 1)[..., ::-1].reshape(across.shape)]


def _near(edges: np.ndarray) -> Indices:
    """Pairs of near images. Candidates share most bits of a random-projection signature.

    Each image has two signatures: its own, and that of its mirror image.
    """
    norms = np.sqrt(np.concatenate([_dot(each, each) for each in _chunks(edges)]))
    reach = _reach(edges, norms)
    signs = random_bits(1, np.arange(_EDGES * 8 * COLUMNS)) % 2
    planes = 2 * signs.reshape(-1, _EDGES).astype(np.float32) - 1
    signatures = [
        np.packbits(each.astype(np.float32) @ side.T > 0, axis=1)
        for side in (planes, _mirrored(planes))
        for each in _chunks(edges)
    ]

    def are_near(ones: Indices, others: Indices) -> np.ndarray:
        is_turned = ones // len(edges) != others // len(edges)
        ones, others = ones % len(edges), others % len(edges)
        turned = edges[others]
        turned[is_turned] = _mirrored(turned[is_turned])
        distances = 1 - _dot(edges[ones], turned) / (norms[ones] * norms[others])
        return distances <= np.minimum(reach[ones], reach[others])

    return near_pairs(np.concatenate(signatures), len(edges), _share_most_bits, are_near)


def _reach(edges: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """The distance within which each image has its copies.

    Plain trousers on a black ground all look alike. So a copy must be `_CLOSER` times closer than
    the image's look-alikes, measured by its `_RANK`th nearest neighbour among `_SAMPLED` images.
    """
    if len(edges) <= _RANK:
        return np.full(len(edges), _DISTANCES[1])
    sampled = spread(len(edges), _SAMPLED)
    sample = edges[sampled].astype(np.float32).T
    scores = (each.astype(np.float32) @ sample / norms[sampled] for each in _chunks(edges))
    ranked = np.concatenate([np.partition(each, -_RANK)[:, -_RANK].copy() for each in scores])
    return np.clip((1 - ranked / norms) / _CLOSER, *_DISTANCES)


def _dot(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", ones.astype(np.float32), others.astype(np.float32)).astype(float)


def _share_most_bits(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each pair of signatures differs in few bits. NumPy 1 has no `bitwise_count`."""
    bits = ones ^ others
    bits -= bits >> 1 & 0x55
    bits = (bits & 0x33) + (bits >> 2 & 0x33)
    counts = (bits + (bits >> 4) & 0x0F).astype(np.float32)
    return counts @ np.ones(COLUMNS, np.float32) <= _MOST_BITS


def _chunks(values: np.ndarray) -> list[np.ndarray]:
    return np.array_split(values, len(values) // _AT_ONCE + 1)
