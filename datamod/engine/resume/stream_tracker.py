"""Tracking the workers' offsets in a stream as `Bookmark`s, so that the stream can be resumed.

It runs in the loader's process, for a `StreamIterator`. `fetch/streams.py` is the workers' side.
"""

import logging

from datamod.compat import huggingface
from datamod.engine.fetch.trail import Trail
from datamod.engine.messages import BatchReport, FetchSpec, StreamOffset
from datamod.epoch.position import Bookmark, ResumeDetail, detail_rank
from datamod.epoch.replay import report_unchecked_replay
from datamod.sources.views import untransformed
from datamod.sources.wrappers import name_of

log = logging.getLogger("datamod")

_SAVED_FIELDS = StreamOffset._fields.index("trail")  # the checksums are saved under their own key


class StreamTracker:
    """Follows one pass over a stream from `start` on.

    `previous_end` is where the previous epoch stopped, if the workers go on with the same copies.

    Attributes:
        mark: the position after the latest batch.
        offsets: how far each worker has read its copy.
        turn: the worker that makes the first batch.
        has_had_rows: whether this pass has had a row for any rank.
    """

    def __init__(
        self, spec: FetchSpec, workers: int, start: Bookmark, previous_end: Bookmark | None
    ) -> None:
        self.mark, self.turn, self.has_had_rows = start, 0, False
        self.offsets = [StreamOffset()] * max(workers, 1)
        self._rank = detail_rank(spec.world_size)
        self._previous_end = _stored_form(previous_end_in(start) or previous_end)
        self._to_discard = 0  # batches to read and drop in order to resume
        if start.step and start.is_another_ranks(spec.world_size):
            self.mark, self._to_discard = (
                Bookmark(start.epoch),
                start.step,
            )  # of another rank's position, only the batch count applies
            stream = untransformed(spec.dataset)
            # A Hugging Face stream's order is set by the epoch.
            if not huggingface.is_stream(stream):
                has_state = any(offset.own is not None for offset in offsets_at(start))
                report_unchecked_replay(name_of(stream), start, has_state, spec.seed is not None)
        elif start.step and start.detail:
            self.offsets, self.turn = offsets_at(start), start.detail["turn"]
        if replayed := self._to_discard or sum(each.batches - each.at for each in self.offsets):
            log.log(
                logging.WARNING if replayed > len(self.offsets) else logging.DEBUG,
                "Resuming by reading %d batches of %s again, as it has no state_dict that holds "
                "its exact place.",
                replayed,
                name_of(spec.dataset),
            )

    def advance(self, report: BatchReport, has_batch: bool) -> Bookmark | None:
        """Record a worker's report, and return the position after its batch.

        Returns None if there is no batch, or if it was delivered before the resume.
        """
        assert report.offset is not None
        offsets = self.offsets
        offsets[report.worker] = report.offset
        self.has_had_rows |= report.tried > len(report.skipped)
        if not has_batch:
            return None
        detail: ResumeDetail = {
            "rank": self._rank,
            "turn": (report.worker + 1) % len(offsets),
            "lanes": [[*offset[:_SAVED_FIELDS]] for offset in offsets],
        }
        if any(trails := [[*offset.trail] if offset.trail else None for offset in offsets]):
            detail["trails"] = trails
        if self._previous_end and any(offset.own is None for offset in offsets):
            detail["left"] = self._previous_end
        step = self.mark.step + 1
        self.mark = Bookmark(self.mark.epoch, step, step, False, detail)
        if self._to_discard:
            self._to_discard -= 1
            return None
        return self.mark


def offsets_at(mark: Bookmark) -> list[StreamOffset]:
    """Return each worker's offset as saved in `mark`, or an empty list if it has none."""
    if not mark.detail:
        return []
    saved = mark.detail["lanes"]
    trails = mark.detail.get("trails", [None] * len(saved))
    return [
        StreamOffset(*fields)._replace(trail=Trail(*trail) if trail else None)
        for fields, trail in zip(saved, trails)
    ]


def previous_end_in(mark: Bookmark) -> Bookmark | None:
    """Return the end of the previous epoch, which `mark` keeps until all workers report a state."""
    return Bookmark(*mark.detail["left"]) if mark.detail and "left" in mark.detail else None


def _stored_form(end: Bookmark | None) -> list[object] | None:
    """Return an epoch's end as later bookmarks store it, or None if it has no stream state."""
    if not (end and end.detail and any(offset.own is not None for offset in offsets_at(end))):
        return None
    detail = end.detail.copy()
    detail.pop("left", None)
    return [*end._replace(detail=detail)]
