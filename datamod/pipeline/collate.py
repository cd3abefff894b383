"""The collate group, and the lengths that batch samplers must plan with under it."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np

from datamod import collate
from datamod.config.parse import Settings
from datamod.config.targets import build_callable
from datamod.datasets.scan import FieldScanner
from datamod.errors import ConfigError, conflict, show
from datamod.indices import Indices

_BY = "batch_sampler.by"


class Collating:
    """`raw` are the dataset's fields, and `seen` those that the collate gets after a transform.

    `pad_id` is None for texts in which any id may be a real token.
    """

    def __init__(
        self,
        settings: Settings,
        raw: FieldScanner,
        seen: FieldScanner,
        pad_id: int | None,
        column: Callable[[str, Any], np.ndarray],
    ) -> None:
        self._option, self._batching = settings.collate, settings.batch_sampler
        self._raw, self._seen, self._pad_id = raw, seen, pad_id
        self._column = column
        self._by_length = self._batching.name in ("bucket", "token_budget")
        self.collate = self._build()

    @property
    def varying(self) -> list[str]:
        """The fields whose length differs between samples, where the collate allows that."""
        return self._varying if isinstance(self.collate, collate.Pad | collate.Pack) else []

    def lengths(self) -> Indices:
        if self._stated is not None:
            return self._stated
        seen, by = self._seen, self._batching.by
        if getattr(self.collate, "shared", False):
            return seen.longest(_BY, getattr(self.collate, "fields", None) or seen.sequences)
        return seen.longest(_BY, (self._varying or seen.sequences) if by is None else [str(by)])

    def padded_lengths(self) -> Indices:
        """The width that each row alone would give a batch."""
        lengths, pads = self.lengths(), self.collate
        if isinstance(pads, collate.Pad):
            lengths = -(-lengths // pads.multiple_of) * pads.multiple_of
        limit = pads.max_length if isinstance(pads, collate.Pad | collate.Pack) else None
        return np.minimum(lengths, limit) if limit else lengths

    @cached_property
    def _stated(self) -> Indices | None:
        """Lengths that the user or the dataset gives, which spare a scan."""
        if (by := self._batching.by) is None:
            # Those from before a transform are near enough to sort by, but not for a budget.
            will_do = self._seen is self._raw or self._batching.name == "bucket"
            stated = self._raw.offered_lengths() if will_do else None
        elif isinstance(by, str | int) and str(by) in self._seen.sequences:
            stated = None
        else:
            stated = self._column(_BY, by)
        if stated is not None and (stated.ndim != 1 or stated.dtype.kind not in "iu"):
            raise ConfigError(
                f"{_BY}={show(by)} holds {stated.dtype}, not lengths.\n"
                "Name a field of lists or arrays, or a column of whole numbers."
            )
        return stated

    @cached_property
    def _varying(self) -> list[str]:
        return self._seen.varying(_BY, scans=self._by_length and self._stated is None)

    def _fields_to_pad(self, limit: float) -> list[str] | None:
        """Also lists, which stacking would turn sideways, unless `limit` would cut a fixed one."""
        sample = self._seen.sample.items()
        lists = [name for name, value in sample if isinstance(value, list) and len(value) <= limit]
        return list(dict.fromkeys([*self._varying, *lists])) or None

    def _build(self) -> Callable[[Any], Any]:
        option = self._option
        kind: Any = {"pad": collate.Pad, "pack": collate.Pack}.get(option.name)
        keys = asdict(option) if kind else {}
        limit = self._batching.max_tokens if getattr(self._batching, "truncate", False) else np.inf
        pads_unasked = option.name == "auto" and bool(self._by_length or self._raw.ragged)
        kind = collate.Pad if pads_unasked else kind
        if limit < np.inf and kind is None:
            clash = (
                "batch_sampler.truncate=true sets the collate's max_length, but "
                f"collate={option.name} has no such key"
            )
            raise ConfigError(
                conflict(clash, "Use collate=pad, or give your Pad a max_length instead")
            )
        if limit < np.inf:
            keys["max_length"] = min(keys.get("max_length") or limit, limit)
        if keys.get("fields") is None and (pads_unasked or limit < np.inf):
            keys["fields"] = self._fields_to_pad(limit)
        if kind is collate.Pad and keys.get("value") is None:
            keys["value"] = self._pad_id or 0
        if pads_unasked and self._pad_id is None:
            keys["mask"] = True
        if kind is not None:
            return kind(**keys)  # type: ignore[no-any-return]
        if option.name == "list":
            return collate.AsList(option.fields)
        if option.name == "custom":
            return build_callable("collate.source", option.source)  # type: ignore[no-any-return]
        return collate.auto if option.name == "auto" else collate.default
