"""Finding a row's images, and where each stands in its conversation.

While a conversation is checked and written, its messages are texts with a `MARK` for each image.
"""

import base64
import re
import reprlib
from collections.abc import Collection, Mapping

from datamod.aliases import Cell
from datamod.datasets.fields.chat.columns import TEXTS, Columns
from datamod.datasets.fields.chat.errors import BadRow
from datamod.datasets.fields.chat.messages import Conversation, Message, is_message, parsed
from datamod.datasets.fields.chat.records import Record, read_conversation

ImageSource = str | bytes  # an image's path, or its content
# Keys in a `Record`: the column of images, and the prefix before the name of each tar member.
COLUMN, MEMBER = "pictures", "member "
MARK = "<\U000f696d>"  # with a private-use character
_NUMBERED = re.compile("<\U000f696d(\\d*)>")  # a mark, with the number of its image if known
_WRITTEN = re.compile(r"\n<image>\Z|<image>\n?")  # the template gives it the model's own spacing
_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path")


def read_with_images(
    record: Record, columns: Columns, drop: Collection[str]
) -> tuple[Conversation, list[ImageSource]]:
    """The conversation with its marks, and the image of each mark."""
    column = record.get(COLUMN)
    column = parsed(column) if isinstance(column, str) else column
    given = list(filter(None, map(_source, column if isinstance(column, list) else [column])))
    named: dict[ImageSource, int] = {}
    marked = {part: _marked(record[part], given, named) for part in TEXTS if part in record}
    conversation = read_conversation(record | marked, columns, drop)
    members = {part[len(MEMBER) :]: record[part] for part in record if part.startswith(MEMBER)}
    if members:
        given = _in_order(members, list(named) or given)
    texts = _with_marks(conversation.messages, len(given))
    numbers = [number for text in texts for number in _NUMBERED.findall(text)]
    own = dict(enumerate(given if members else named))
    if named and not numbers.count("") and {*given} <= {*own.values()} and len(own) == len(named):
        sources = [own[int(number)] for number in numbers]
    elif not named and len(numbers) == len(given):
        sources = given
    else:
        raise BadRow(
            f"The messages have places for {len(numbers)} images and name {len(named)}, and the "
            f"row has {len(given)} beside them.\nGive each <image> or image part one image, either "
            "all in the parts or all in the column that dataset.images names."
        )
    messages = [
        message | {"content": _NUMBERED.sub(MARK, text)}
        for message, text in zip(conversation.messages, texts)
    ]
    return conversation._replace(messages=messages), sources


def in_parts(message: Message) -> Message:
    """The message as the templates of processors take it."""
    parts: list[dict[str, str]] = []
    for place, text in enumerate((message["content"] or "").split(MARK)):
        if place:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts or [{"type": "text", "text": ""}]}


def _source(cell: Cell) -> ImageSource | None:
    """The image in a cell that is a path, bytes, a data URL, or a record of one of those."""
    if isinstance(cell, dict):
        return next(filter(None, (_source(cell.get(key)) for key in _SOURCE_KEYS)), None)
    if not isinstance(cell, str | bytes | None):
        raise BadRow(f"{reprlib.repr(cell)} is no image.\nGive a path, or a file's bytes.")
    if not isinstance(cell, str):
        return cell
    if cell.startswith("data:"):
        try:
            return base64.b64decode(cell.partition(",")[2])
        except ValueError:
            raise BadRow(f"{reprlib.repr(cell)} is not Base64.\nWrite it again.") from None
    if "://" in (path := cell.strip().removeprefix("file://")):
        raise BadRow("An image is given by its URL.\nDownload the images, and give their paths.")
    return path.replace("\\", "/")


def _marked(cell: Cell, given: list[ImageSource], named: dict[ImageSource, int]) -> Cell:
    """The cell with a mark in place of each image part. Their own sources are added to `named`."""

    def marked(part: Cell) -> Cell:
        if (
            not isinstance(part, dict)
            or part.get("type", part.get("image") and "image") not in _TYPES
        ):
            return part
        source = _source(part)
        if not source and isinstance(index := part.get("index"), int) and 0 <= index < len(given):
            source = given[index]
        number = named.setdefault(source, len(named)) if source else ""
        return {"type": "text", "text": f"{MARK[:-1]}{number}>"}

    messages = parsed(cell) if isinstance(cell, str) else cell
    if not (isinstance(messages, list) and messages and all(map(is_message, messages))):
        return cell
    return [
        each | {"content": list(map(marked, each["content"]))}
        if isinstance(each.get("content"), list)
        else each
        for each in messages
    ]


def _with_marks(messages: list[Message], count: int) -> list[str]:
    """The messages' texts, with a mark for each of `count` images. By default images come first."""
    texts = [message["content"] for message in messages]
    if not any(map(_NUMBERED.search, texts)):
        texts = [_WRITTEN.sub(MARK, text) for text in texts]
    asking = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if asking and not any(map(_NUMBERED.search, texts)):
        texts[asking[0]] = MARK * count + texts[asking[0]]
    return texts


def _in_order(members: Mapping[str, bytes], names: list[ImageSource]) -> list[ImageSource]:
    """A tar sample's images: as its JSON names them, or else by the numbers in their names."""
    order = sorted(members, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))
    endings = [
        max(
            (each for each in order if f".{name!s}".lower().endswith(f".{each}")),
            key=len,
            default="",
        )
        for name in names
    ]
    return [members[name] for name in (endings if sorted(endings) == sorted(order) else order)]
