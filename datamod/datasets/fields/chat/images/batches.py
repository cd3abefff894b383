"""Batches of conversations with images, as the model's processor would give them."""

from collections.abc import Callable, Mapping, Sequence

import torch

from datamod.aliases import Batch, Sample
from datamod.collate import Padded
from datamod.datasets.fields.chat.images.processor import Processor
from datamod.errors import ConfigError


class WithImages:
    """A collate that pads the tokens with `collate`, and runs the processor on the `images`."""

    def __init__(self, collate: Callable[[list[Sample]], Batch], processor: Processor) -> None:
        self.collate, self.processor = collate, processor

    def __call__(self, samples: Sequence[Sample]) -> dict[str, Batch]:
        joined = self.collate(
            [{k: v for k, v in each.items() if k != "images"} for each in samples]
        )
        batch = {k: v.values if isinstance(v, Padded) else v for k, v in joined.items()}
        processor, ids = self.processor, batch["input_ids"]
        is_image, is_packed = ids == processor.token_id, "position_ids" in batch
        if not is_packed:
            lengths = torch.tensor([len(each["input_ids"]) for each in samples])
            mask = (torch.arange(ids.shape[1]) < lengths[:, None]).long()
            batch["attention_mask"] = mask.flip(1) if self._pads_left else mask
        if processor.family.token_types:
            batch[processor.family.token_types] = is_image.long()
        images, counts = [each["images"] for each in samples], [0] * len(samples)
        if any(images):
            arguments, counts = processor.process(images)
            batch |= arguments
        for row, found, expected in zip(images, counts, is_image.sum(1).tolist()):
            if found != expected:
                sizes = ", ".join(f"{each.shape[2]}x{each.shape[1]}" for each in row)
                raise ConfigError(
                    f"The processor gives {found:,} tokens to a row's images of [{sizes}], but the "
                    f"row has {expected:,} places for them.\nLet no transform or collate resize "
                    "the images or cut the tokens; use dataset.processor_args and "
                    "dataset.max_length for that."
                )
        if is_packed and processor.family.has_grid_positions:
            merged = processor.loaded.image_processor.merge_size
            grids = (batch["image_grid_thw"][:, 1:] // merged).tolist() if any(images) else []
            batch["position_ids"] = _grid_positions(batch, is_image, grids)
        return batch

    @property
    def _pads_left(self) -> bool:
        return getattr(self.collate, "side", None) == "left"


def _grid_positions(
    packs: Mapping[str, torch.Tensor], is_image: torch.Tensor, grids: list[list[int]]
) -> torch.Tensor:
    """[4, B, T]: each token's position in its sample, and then its time, row and column there.

    The model computes these M-RoPE positions only for unpacked rows. An image advances the position
    of the text after it by the longer side of its grid.
    """
    places, bounds = packs["position_ids"], packs["cu_seq_lens_q"]
    axes = places.flatten().repeat(3, 1)
    image_places = is_image.flatten().nonzero().flatten()
    for height, width in grids:
        first, cells = int(image_places[0]), torch.arange(height * width)
        after, end = first + len(cells), int(bounds[bounds > first][0])
        within = torch.stack([torch.zeros_like(cells), cells // width, cells % width])
        axes[:, first:after] = axes[0, first] + within
        axes[:, after:end] -= len(cells) - max(height, width)
        image_places = image_places[len(cells) :]
    return torch.cat([places[None], axes.view(3, *places.shape)])
