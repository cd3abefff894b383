"""The field `chat` with a `processor`: the tokens of each conversation, and its `images`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import groupby
from typing import NamedTuple

import numpy as np

from datamod.aliases import Sample, State
from datamod.collate.padding_values import IGNORED
from datamod.config.schema.files.chat import ChatKeys
from datamod.datasets.cache import Entry
from datamod.datasets.column_names import listed
from datamod.datasets.fields.base import FieldContext
from datamod.datasets.fields.chat.answers import Span, Written
from datamod.datasets.fields.chat.columns import Columns
from datamod.datasets.fields.chat.errors import BadRow
from datamod.datasets.fields.chat.field import ChatField
from datamod.datasets.fields.chat.images.files import ImageLists, file_record, row_record
from datamod.datasets.fields.chat.images.marks import COLUMN, MEMBER, ImageSource, read_with_images
from datamod.datasets.fields.chat.images.processor import ProcessorTokenizer
from datamod.datasets.fields.chat.records import Record
from datamod.datasets.fields.chat.screen import Screen
from datamod.datasets.fields.chat.tokenising import CutRows, blocks, samples_of_blocks
from datamod.datasets.fields.traits import Panels, Piece
from datamod.datasets.images.decoding import BadImage, read_size
from datamod.datasets.reader import FieldSpec, Kind
from datamod.datasets.rows.base import Media, NamedBytes
from datamod.datasets.samples import SampleColumn
from datamod.datasets.stored_paths import StoredNames, stored_path
from datamod.errors import ConfigError, conflict
from datamod.sources.ragged import Ragged
from datamod.system.progress import progress_bar

VERSION = 1  # of the image arrays that this field adds; part of the cache key


class _Counted(NamedTuple):
    """An image whose header has been read."""

    record: bytes
    text: str  # what the processor writes for it


class ImageChatField(ChatField):
    """A chat with images. Image headers give each row's exact token count without decoding."""

    is_marked = False  # each row that is used fits a pack, and has a token to train on
    truncation = None
    _tokenizer: ProcessorTokenizer

    def __init__(self, options: ChatKeys, context: FieldContext) -> None:
        self._root: str | None = None  # where relative paths start, if that is clear
        with suppress(ConfigError):
            self._root = os.path.abspath(stored_path(options.root or context.rows.root()))
        super().__init__(options, context)
        if not (self._scan.meta["counts"].get("images") or options.images or context.saved):
            raise ConfigError(
                f"{context.key('processor')} is set, but no row has an image.\nName their column "
                f"with {context.key('images')}, or set that to none if there are only texts."
            )
        if self.truncation:
            self.truncation.pop("images", None)

    @property
    def identity(self) -> object:
        return [super().identity, VERSION, self._root]

    def fit(self, observed: Sequence[State]) -> State:
        if len({each.get("images") for each in observed}) > 1:
            clash = "the parts of a mixture do not all have the same processor"
            raise ConfigError(conflict(clash, "Set dataset.processor once, for all parts"))
        return super().fit(observed)

    def encode(self, parsed: Entry, state: State) -> dict[str, SampleColumn]:
        images = Ragged.from_flat(parsed.arrays["files"], parsed.arrays["file_bytes"])
        return super().encode(parsed, state) | {"images": images}

    def values(self, state: State) -> Mapping[str, SampleColumn]:
        values = super().values(state)
        return {**values, "images": ImageLists(values["images"], self.lengths())}

    def specs(self, state: State) -> dict[str, FieldSpec]:
        specs = super().specs(state) | {"images": FieldSpec("other", Kind.CHAT_IMAGES)}
        specs["input_ids"] = specs["input_ids"]._replace(processor=self._tokenizer.processor)
        return specs

    def show(self, row: int, sample: Mapping[str, Sample], state: State) -> Panels:
        processor, ids = self._tokenizer.processor, np.asarray(sample["input_ids"])
        is_trained = np.asarray(sample["labels"]) != IGNORED
        places, pieces, start = np.flatnonzero(ids == processor.token_id), [], 0

        def texts(stop: int) -> Iterator[Piece]:
            for trained, run in groupby(range(start, stop), is_trained.item):
                yield Piece(self._tokenizer.decode(ids[list(run)].tolist()), is_trained=trained)

        for image in sample["images"]:
            count = processor.text_for(image.shape[1:]).count(processor.token)
            note = f"{image.shape[2]}×{image.shape[1]}, {count:,} tokens"
            pieces += [*texts(places[0]), Piece(image.transpose(1, 2, 0), note)]
            start, places = places[count - 1] + 1, places[count:]
        return {"conversation": [*pieces, *texts(len(ids))]}

    def _open_tokenizer(self) -> ProcessorTokenizer:
        options, (name, template) = self.options, map(self._located, ("tokenizer", "template"))
        tokenizer = ProcessorTokenizer(
            name, template, options.template_args, options.processor_args
        )
        if self.context.packs and not tokenizer.processor.family.takes_packs:
            raise ConfigError(
                f"In a pack, the model of {name} would let the wrong tokens attend to each other."
                "\nRemove dataset.pack; batch_sampler=bucket also saves padding."
            )
        tokenizer.require_as_trained(self.context.saved or {})
        return tokenizer

    def _choose_columns(self) -> tuple[Columns, list[str]]:
        options, key = self.options, self.context.key
        found, _ = super()._choose_columns()
        if found.keys() & {"input_ids", "rejected"}:
            raise ConfigError(
                f"{key('processor')} needs conversations, and takes neither ready input_ids nor "
                f"preference pairs.\nName them with {key('messages')} or {key('completion')}."
            )
        usual = [found.pop(part) for part in list(found) if part.startswith(("image", "img"))]
        if options.images == "none":
            return found, []
        if options.images is not None:
            name = self.rows.names.find(key("images"), options.images)
            usual = [name.removesuffix(".bytes")]
        members = self.rows.names.image_members
        usual = [name for name in usual if self.rows.names.get(name) not in members]
        if len(usual) > 1:
            raise ConfigError(
                f"{' and '.join(usual)} could each be the images.\nChoose with {key('images')}."
            )
        return found | dict(zip([COLUMN], usual)) | {MEMBER + name: name for name in members}, []

    def _choose_limit(self) -> tuple[int | None, str]:
        """As in the base class, but at most dataset.pack, because packing cannot cut images."""
        (limit, key), packing = super()._choose_limit(), self.context.packing
        if packing and packing.overlong == "split":
            clash = "dataset.overlong=split would part the answers from their images"
            raise ConfigError(conflict(clash, "Remove it"))
        if packing and packing.pack and packing.overlong != "refuse":
            return (
                (limit, key) if limit and limit <= packing.pack else (packing.pack, "dataset.pack")
            )
        return limit, key

    def _conversations(self, screen: Screen) -> CutRows:
        options, tokenizer, stored = self.options, self._tokenizer, StoredNames()
        writer = self._writer(tokenizer)
        images: list[list[_Counted]] = []  # of each row

        def write(record: Record) -> tuple[Written, list[_Counted]]:
            conversation, sources = read_with_images(record, screen.parts, listed(options.drop))
            name = f"of {screen.cells.where(len(images))}" if sources else ""
            own = [
                self._counted(self._media(source, f"number {number} {name}", stored))
                for number, source in enumerate(sources, 1)
            ]
            return self._expanded(writer.write(conversation), [each.text for each in own]), own

        def texts() -> Iterator[Written]:
            is_whole = self.rows.is_held and len(screen.cells) == self.rows.size > 1
            bar = progress_bar("Tokenising", len(screen.cells)) if is_whole else None
            with bar or nullcontext(lambda count: None) as advance:
                for each in screen.read(write):
                    written, own = each or (Written("", []), [])
                    images.append(own)
                    advance(1)
                    yield written

        tokens = blocks(texts(), tokenizer.encode, tokenizer.added)
        samples = samples_of_blocks(tokens, self._limit, ends_at_targets=True)
        screen.notes += writer.notes
        screen.counts += writer.counts
        screen.counts["images"] += sum(map(len, images))
        samples.arrays.update(self._files_kept(samples.arrays, images))
        return samples

    def _media(self, source: ImageSource, name: str, stored: StoredNames) -> Media:
        if isinstance(source, bytes):
            return NamedBytes(source, name)
        if self._root is None and not os.path.isabs(source):
            raise ConfigError(
                f"The path {source} is relative, but the rows lie at a URL or in several folders.\n"
                f"Set {self.context.key('root')} to the folder that the paths start from."
            )
        return os.path.join(root := self._root or "", stored.path(root, source))

    def _counted(self, media: Media) -> _Counted:
        try:
            size = read_size(media)
            return _Counted(file_record(media, size), self._tokenizer.processor.text_for(size))
        except BadImage as error:
            fault = str(error).partition("\n")[0]
            raise BadRow(f"{fault}\nMend it, or set {self.context.key('root')}.") from None
        except ValueError as error:
            raise BadRow(f"The processor refuses the image {media}: {error}\nCrop it.") from None

    def _expanded(self, written: Written, texts: list[str]) -> Written:
        """The text with each image's tokens in place of its mark. Image tokens get no loss."""
        processor = self._tokenizer.processor
        first, *others = written.text.split(processor.mark)
        if len(others) != len(texts) or any(processor.token in each for each in (first, *others)):
            raise BadRow(
                f"The row has {len(texts)} images, but the template writes {processor.mark} "
                f"{len(others)} times.\nPut the images in the user's messages, and spell out none "
                "of the model's image tokens."
            )
        text, start = "", 0
        spans: list[Span] = []
        for piece, image in zip((first, *others), (*texts, "")):
            stop, grown = start + len(piece), len(text) - start
            within = ((max(a, start), min(b, stop)) for a, b in written.spans)
            spans += [(a + grown, b + grown) for a, b in within if a < b]
            text, start = text + piece + image, stop + len(processor.mark)
        return Written(text, spans)

    def _files_kept(
        self, arrays: Mapping[str, np.ndarray], images: list[list[_Counted]]
    ) -> dict[str, np.ndarray]:
        """The records of the images whose tokens are left once the rows are cut."""
        processor, rows = self._tokenizer.processor, []
        for ids, own in zip(np.split(arrays["input_ids"], arrays["lengths"].cumsum()), images):
            ends = np.cumsum([each.text.count(processor.token) for each in own])
            kept = np.count_nonzero(ends <= np.count_nonzero(ids == processor.token_id))
            rows.append(row_record(len(ids), (each.record for each in own[:kept])))
        sizes = np.fromiter(map(len, rows), np.int64, len(rows))
        return {"files": np.frombuffer(b"".join(rows), np.uint8), "file_bytes": sizes}
