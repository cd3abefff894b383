"""Cutting texts into words, and numbering the words that the training rows have."""

import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.aliases import State
from datamod.datasets.cache import Entry
from datamod.datasets.fields.tokens.tokenising import in_chunks
from datamod.datasets.rows.base import Block
from datamod.errors import ConfigError

PAD, UNKNOWN, RESERVED = 0, 1, 2  # two special token ids, and their count
DEFAULT_VOCAB_SIZE = 50_000
# Punctuation, symbols, and the characters of scripts that put no spaces between words. Each keeps
# the accents and vowel signs that follow it.
_STANDS_ALONE = (
    r"[^\pL\pN\pM\p{Cf}_\s]\pM*"
    r"|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\pM*"
)
_STRAIGHT_QUOTES = str.maketrans("‘’‚“”„", "'''" + '"""')


def split_words(
    texts: pa.Array, lowercase: bool, max_length: int | None, on_all_cores: bool = True
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """All words end to end, as indices into a sorted list; each text's length; and that list.

    An empty text has one empty word, since attention over no tokens gives NaN.
    """
    # Use long runs, because each run has its own list of words, and the lists must be merged.
    runs = in_chunks(lambda run: _split(run, max_length), texts, on_all_cores, scale=4)
    chunks, lengths = zip(*runs)
    chunks = pa.chunked_array(chunks).unify_dictionaries().chunks
    spellings = chunks[0].dictionary.to_pylist()
    plain = [_plain(word.lower() if lowercase else word) for word in spellings]
    words = sorted(set(plain))
    places = _places(plain, words).to_numpy()
    codes = np.concatenate([places[chunk.indices.to_numpy()] for chunk in chunks])
    return codes, np.concatenate(lengths), words


def _plain(word: str) -> str:
    """One spelling, whichever keyboard or editor wrote it."""
    if word.isascii():
        return word
    return unicodedata.normalize("NFC", word).translate(_STRAIGHT_QUOTES)


def _split(texts: pa.Array, max_length: int | None) -> tuple[pa.Array, np.ndarray]:
    spaced = pc.replace_substring_regex(texts, _STANDS_ALONE, r" \0 ")
    lists = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(spaced))
    words, lengths = lists.flatten(), pc.list_value_length(lists).to_numpy().astype(np.int64)
    if max_length is not None and lengths.max() > max_length:
        positions = np.arange(len(words)) - np.repeat(lengths.cumsum() - lengths, lengths)
        words, lengths = words.filter(positions < max_length), np.minimum(lengths, max_length)
    return words.dictionary_encode(), lengths


def count_words(words: list[str], codes: np.ndarray) -> Counter[str]:
    """How often `codes` index each of the `words`. The empty word is left out, to stay unknown."""
    counts = np.zeros(len(words), np.int64)
    step = max(len(words), 1 << 20)  # in steps, because bincount copies its input to int64
    for start in range(0, len(codes), step):
        counts += np.bincount(codes[start : start + step], minlength=len(words))
    return Counter({word: n for word, n in zip(words, counts.tolist()) if word and n})


def words_in(parsed: Entry) -> list[str]:
    """The list of words that a parsed block's `codes` index."""
    return parsed.arrays["words"].tobytes().decode().split("\n")


class WordCounts:
    """The `FitTally` that a vocabulary is made from."""

    name: ClassVar[str] = "words 1"
    is_full = False

    def __init__(self) -> None:
        self._counts = Counter[str]()

    def add(self, block: Block, marks: np.ndarray) -> None:
        if "words" in (arrays := block.parsed.arrays):
            codes = arrays["codes"][marks.astype(bool).repeat(arrays["lengths"])]
            self._counts.update(count_words(words_in(block.parsed), codes))

    def entry(self) -> Entry:
        return Entry({}, {"counts": dict(sorted(self._counts.items()))})

    def join(self, start: int, entry: Entry) -> None:
        self._counts.update(entry.meta["counts"])


def fit_vocabulary(
    counts: Counter[str],
    vocab_size: int | None,
    min_count: int,
    key: Callable[[str], str] = "dataset.{}".format,
) -> State:
    """The field's state. The commonest words come first, with ties in code point order."""
    size = vocab_size or DEFAULT_VOCAB_SIZE
    common = sorted(word for word, count in counts.items() if count >= min_count)
    vocabulary = sorted(common, key=counts.__getitem__, reverse=True)[: size - RESERVED]
    if size <= RESERVED or not vocabulary:
        raise ConfigError(
            f"No word of the training rows is kept with {key('vocab_size')}={size} and "
            f"{key('min_count')}={min_count}.\nRaise the one or lower the other."
        )
    facts = {"vocab_size": RESERVED + len(vocabulary), "pad_id": PAD, "unknown_id": UNKNOWN}
    return facts | {"vocabulary": vocabulary}


def ids_of(words: list[str], vocabulary: list[str]) -> np.ndarray:
    """The token id of each word, or UNKNOWN if the vocabulary lacks it."""
    places = _places(words, vocabulary).fill_null(UNKNOWN - RESERVED)
    return (places.to_numpy() + RESERVED).astype(np.int32)


def _places(words: list[str], among: list[str]) -> pa.Array:
    return pc.index_in(pa.array(words, pa.large_string()), pa.array(among, pa.large_string()))
