"""The collate group, and the lengths that batch samplers must plan with under it."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from datamod import collate
from datamod.config.settings import Settings
from datamod.config.targets import build_callable
from datamod.datasets.fields import Fields
from datamod.errors import ConfigError, conflict
from datamod.orders import Indices

_BY = "batch_sampler.by"


class Collating:
    """`raw` are the dataset's fields, and `seen` those that the collate gets after a transform."""

    def __init__(self, settings: Settings, raw: Fields, seen: Fields) -> None:
        self._option, self._batching = settings.collate, settings.batch_sampler
        self._raw, self._seen = raw, seen
        self.collate = self._build()

    @property
    def varying(self) -> list[str]:
        """The fields whose length differs between samples, where the collate allows that."""
        return self._seen.varying if isinstance(self.collate, collate.Pad | collate.Pack) else []

    def lengths(self) -> Indices:
        """For sorting, the lengths before any transform are near enough, and cheaper."""
        return self._raw.lengths(_BY, self._batching.by)

    def padded_lengths(self) -> Indices:
        """The width that each row alone would give a batch."""
        by, pads = self._batching.by, self.collate
        names_a_sequence = isinstance(by, str | int) and str(by) in self._seen.sequences
        if not (names_a_sequence or (by is None and self._raw.offered_lengths() is None)):
            lengths = self.lengths()  # the user has said what they are
        elif isinstance(pads, collate.Pad) and pads.shared:
            lengths = self._seen.longest(_BY, pads.fields or self._seen.sequences)
        else:
            lengths = self._seen.lengths(_BY, by)
        if isinstance(pads, collate.Pad):
            lengths = -(-lengths // pads.multiple_of) * pads.multiple_of
        limit = pads.max_length if isinstance(pads, collate.Pad | collate.Pack) else None
        return np.minimum(lengths, limit) if limit else lengths

    def _build(self) -> Callable[[Any], Any]:
        option, batching = self._option, self._batching
        kind: Any = {"pad": collate.Pad, "pack": collate.Pack}.get(option.name)
        keys = asdict(option) if kind else {}
        if option.name == "auto" and (
            self._raw.ragged or batching.name in ("bucket", "token_budget")
        ):
            kind, keys = collate.Pad, {"fields": self._seen.varying or None}
        if getattr(batching, "truncate", False):
            if kind is None:
                clash = (
                    "batch_sampler.truncate=true sets the collate's max_length, but "
                    f"collate={option.name} has no such key"
                )
                raise ConfigError(
                    conflict(
                        clash, "Use collate=pad, or give your Pad a max_length and remove truncate"
                    )
                )
            keys["max_length"] = min(
                keys.get("max_length") or batching.max_tokens, batching.max_tokens
            )
            if keys["fields"] is None:  # or a long feature vector would be cut as well
                keys["fields"] = self._seen.varying or None
        if kind is not None:
            return kind(**keys)  # type: ignore[no-any-return]
        if option.name == "list":
            return collate.AsList(option.fields)
        if option.name == "custom":
            return build_callable("collate.source", option.source)  # type: ignore[no-any-return]
        return collate.auto if option.name == "auto" else collate.default
