"""Checksums of a stream's samples, to check that a replay on resume gives the same samples."""

from contextlib import suppress
from typing import Literal, NamedTuple

from datamod.aliases import Sample
from datamod.epoch.checksums import checksum, parts_of

EARLY_BATCHES = 8
_WIDEST_GAP = 32  # the most batches from one checksum to the next
_FIELDS = 8  # a longer tuple or list is checksummed as a single field

Likeness = Literal["same", "partly", "other"]


class Trail(NamedTuple):
    """Checksums, field by field, of an epoch's first sample and of some batches' last samples.

    Fields are kept apart because one field may differ between runs, such as a path in a job's
    folder, while another still shows that the rows are the same.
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
        # A checksum may cost more than a batch, so the gap grows to about an eighth of `batches`.
        if batches % min(1 << max(batches.bit_length() - 4, 0), _WIDEST_GAP):
            return self
        fields = _by_field(sample) + self.first  # padded, in case this sample has fewer fields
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
        with suppress(Exception):  # a user's object may raise when it is inspected
            fields = parts_of(sample)
    return [checksum(field) for field in fields or [sample]]
