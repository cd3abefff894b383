"""Checksums of a stream's samples so far, against which a replay is checked."""

from contextlib import suppress
from typing import Literal, NamedTuple

from datamod.aliases import Sample
from datamod.epoch.checksums import checksum, parts_of

EARLY_BATCHES = 8
_WIDEST_GAP = 32  # between batches that are checked
_FIELDS = 8  # a longer tuple or list is one value

Likeness = Literal["same", "partly", "other"]


class Trail(NamedTuple):
    """Checksums, field by field, of an epoch's first sample and of the last of some batches.

    Fields are kept apart because one may differ between runs, such as a path in a job's folder,
    while another still shows that the rows are the same.
    """

    first: list[int]
    running: list[int]  # 0 for a field that has never changed, and so shows nothing
    early: list[int]  # `running` after `EARLY_BATCHES`, to abandon a wrong replay early

    @classmethod
    def beginning_with(cls, sample: Sample) -> "Trail":
        first = _by_field(sample)
        return cls(first, [0] * len(first), [0] * len(first))

    def after(self, sample: Sample, batches: int) -> "Trail":
        """The trail after batch number `batches`, whose last sample is `sample`."""
        # A checksum may cost more than a batch, so checks thin out to an eighth of the batches so
        # far.
        if batches % min(1 << max(batches.bit_length() - 4, 0), _WIDEST_GAP):
            return self
        fields = _by_field(sample) + self.first  # so that one with fewer fields also fits
        running = [
            so_far if new == first else (so_far * 1_000_003 + new + batches) % 2**61
            for so_far, first, new in zip(self.running, self.first, fields)
        ]
        return Trail(self.first, running, running if batches <= EARLY_BATCHES else self.early)

    def likeness(self, saved: "Trail", early: bool = False) -> Likeness:
        """Whether all fields match those of `saved`, only some, or none."""
        now, then = (self.early, saved.early) if early else (self.running, saved.running)
        if self.first == saved.first and now == then:
            return "same"
        return "partly" if any(a == b != 0 for a, b in zip(now, then)) else "other"


def _by_field(sample: Sample) -> list[int]:
    fields = None
    if not isinstance(sample, tuple | list) or len(sample) <= _FIELDS:
        with suppress(Exception):  # users' objects may refuse
            fields = parts_of(sample)
    return [checksum(field) for field in fields or [sample]]
