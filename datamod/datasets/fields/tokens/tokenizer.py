"""Loading and calling tokenizers of Hugging Face's library `tokenizers`."""

import copy
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.aliases import State
from datamod.config.schema.base import Location
from datamod.datasets.column_names import is_hub_name
from datamod.datasets.stored_paths import stored_path
from datamod.errors import ConfigError, import_extra

if TYPE_CHECKING:
    import tokenizers

_PAD_TOKENS = ("[PAD]", "<pad>", "<PAD>", "<|pad|>", "<|padding|>")
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_WAY_OUT = (
    "Give a tokenizer.json, a folder that has one, or the name of a model on the Hugging Face Hub."
)
_for_good = ExitStack()  # contexts that last as long as the process
_loaded: dict[tuple[str, str | None, bool], "TextTokenizer"] = {}


class Tokenizer:
    """A loaded tokenizer of the `tokenizers` library.

    Attributes:
        vocabulary_digest: equal for tokenizers whose ids mean the same, however they were loaded.
        fingerprint: what a checkpoint keeps, to tell whether it was trained with this tokenizer.
        digest: a hash of all that decides the ids, for the cache. It varies by library release.
    """

    digest: str
    _key: Callable[[str], str] = "dataset.{}".format  # a key as the user writes it

    def __init__(self, name: str | os.PathLike[str], backend: "tokenizers.Tokenizer") -> None:
        self.name, self._backend = name, backend
        self._vocabulary: dict[str, int] = backend.get_vocab()
        self.vocab_size = max(self._vocabulary.values()) + 1
        self.fingerprint = self.vocabulary_digest = json_digest(self._vocabulary)

    def require_as_trained(self, fitted: State) -> None:
        if fitted.get("fingerprint") not in (None, self.fingerprint, self.vocabulary_digest):
            raise ConfigError(
                f"{self._key('tokenizer')}={self.name} has another vocabulary than the "
                f"checkpoint's.\nUse the tokenizer that it was trained with, {fitted['tokenizer']}."
            )

    def decode(self, ids: list[int], skips_special: bool = False) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=skips_special))

    def on_our_threads(self) -> AbstractContextManager[None]:
        """A block in which the library starts no threads, so that ours can call it."""
        return without_own_threads()


class TextTokenizer(Tokenizer):
    """The tokenizer of a text field. It never pads, and only `max_length` cuts a text."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        max_length: int | None,
        key: Callable[[str], str] = "dataset.{}".format,
        is_pair: bool = False,
        cuts_left: bool = False,
    ) -> None:
        self.name, self._key = name, key
        self._is_on_hub = is_hub_name(name) and not stored_path(name).exists()
        self._library = import_extra("tokenizers", f"{key('tokenizer')}={name}")
        with self._blamed("load"):
            spec = json.loads(self._load().to_str())
            padding = spec.get("padding")
            spec |= {"padding": None, "truncation": None}
            if spec["model"].get("dropout"):
                spec["model"]["dropout"] = None
            backend = self._built(spec)
            pad_token = self._named_token("pad_token")
            added = len((backend.encode("", "") if is_pair else backend.encode("")).ids)
            self._example = backend.encode("a", "a") if is_pair else backend.encode("a")
        self._marks_spaces = "ByteLevel" in json.dumps(spec.get("pre_tokenizer"))
        if max_length is not None and max_length <= added:
            raise ConfigError(
                f"{key('max_length')}={max_length} leaves no room beside the {added} tokens that "
                f"{name} adds.\nRaise it."
            )
        if max_length is not None:  # the tokenizer cuts, so that its closing token stays
            cut = {"strategy": "LongestFirst", "stride": 0, "max_length": max_length}
            spec["truncation"] = cut | {"direction": "Left" if cuts_left else "Right"}
            backend = self._built(spec)
        super().__init__(name, backend)
        vocabulary = self._vocabulary
        self.digest = json_digest(spec)
        pad_id: int | None
        if pad_token in vocabulary:
            pad_id = vocabulary[pad_token]
        elif padding:
            pad_id = padding["pad_id"]
        else:
            pad_id = next((vocabulary[token] for token in _PAD_TOKENS if token in vocabulary), None)
        self.facts = {
            "vocab_size": self.vocab_size,
            "pad_id": pad_id,
            "unknown_id": vocabulary.get(
                spec["model"].get("unk_token"), spec["model"].get("unk_id")
            ),
            "fingerprint": self.fingerprint,
        }

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """All ids end to end, and each text's length. Call it inside `on_our_threads`."""
        return _flat([encoding.ids for encoding in self._encodings(texts)])

    def encode_inputs(self, inputs: list[Any], are_words: bool) -> dict[str, np.ndarray]:
        """As `encode`, for pairs or lists of words too: `codes`, `lengths` and the tokens' `types`.

        For words, `starts` has the place of each one's first token in its row, or -1.
        """
        if are_words and self._marks_spaces:  # a byte-level tokenizer expects a leading space
            inputs = [[word and f" {word.removeprefix(' ')}" for word in row] for row in inputs]
        encodings = self._encodings(inputs, are_words)
        codes, lengths = _flat([encoding.ids for encoding in encodings])
        types = _flat([encoding.type_ids for encoding in encodings])[0].astype(np.uint8)
        arrays = {"codes": codes, "lengths": lengths, "types": types}
        if are_words:
            arrays["starts"] = _flat(list(map(_word_starts, encodings, inputs)))[0]
        return arrays

    def _encodings(self, inputs: list[Any], are_words: bool = False) -> list["tokenizers.Encoding"]:
        # encode_batch_fast leaves out the offsets. Not all releases have it.
        encode = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)
        with self._blamed("use"):
            if are_words:
                return list(self._backend.encode_batch(inputs, is_pretokenized=True))
            return list(encode(inputs))

    @property
    def has_types(self) -> bool:
        """Whether its `token_type_ids` are not all 0."""
        return any(self._example.type_ids)

    def added_tokens(self) -> list[list[int]]:
        """The ids of the special tokens before the text, between a pair's texts, and at the end."""
        found: list[list[int]] = [[]]
        texts = self._example.sequence_ids
        for id, text, before in zip(self._example.ids, texts, [None, *texts]):
            if text is None:
                found[-1].append(id)
            elif text != before:
                found.append([])
        return found

    def end_id(self, token: str | None) -> int:
        """The id of `token`, or else of the token with which this tokenizer ends a text."""
        with self._blamed("load"):
            named = token or self._named_token("eos_token")
        for each in [named] if named else _END_TOKENS:
            if each in self._vocabulary:
                return self._vocabulary[each]
        lacks = f"has no token {named!r}" if named else "names no end token"
        raise ConfigError(
            f"{self._key('tokenizer')}={self.name} {lacks}, to put after each document.\n"
            f"Name one of its tokens with {self._key('end_token')}."
        )

    def _load(self) -> "tokenizers.Tokenizer":
        path = stored_path(self.name)
        if self._is_on_hub:
            return self._library.Tokenizer.from_pretrained(self.name)
        file = path / "tokenizer.json" if path.is_dir() else path
        return self._library.Tokenizer.from_str(file.read_text("utf-8-sig"))

    def _named_token(self, key: str) -> str | None:
        """The token that transformers' settings beside tokenizer.json give for a `key`."""
        for file in filter(None, map(self._file_beside, _SETTINGS_FILES)):
            if token := json.loads(file.read_bytes()).get(key):
                return token["content"] if isinstance(token, dict) else token
        return None

    def _file_beside(self, name: str) -> Path | None:
        if self._is_on_hub:
            from huggingface_hub import hf_hub_download
            from huggingface_hub.utils import EntryNotFoundError

            with suppress(EntryNotFoundError):
                return Path(hf_hub_download(str(self.name), name))
            return None
        path = stored_path(self.name)
        folder = path.parent if path.name == "tokenizer.json" else path
        return folder / name if (folder / name).is_file() else None

    def _built(self, spec: Mapping[str, object]) -> "tokenizers.Tokenizer":
        built = self._library.Tokenizer.from_str(json.dumps(spec))
        return built.compile() if hasattr(built, "compile") else built  # from tokenizers 1.0 on

    def _blamed(self, verb: str) -> AbstractContextManager[None]:
        return as_config_error(f"Cannot {verb} {self._key('tokenizer')}={self.name}", _WAY_OUT)


@contextmanager
def as_config_error(what: str, way_out: str) -> Iterator[None]:
    """Reports any error of Hugging Face's libraries, which raise plain Exceptions too."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{what}: {cause}\n{way_out}") from None


@contextmanager
def without_own_threads() -> Iterator[None]:
    """Turns off the library's thread pool, which would be missing in a forked worker."""
    import tokenizers as library

    if hasattr(library, "set_max_threads"):
        threads = library.get_max_threads()
        library.set_max_threads(1)
        try:
            yield
        finally:
            library.set_max_threads(threads)
        return
    key = "TOKENIZERS_PARALLELISM"
    before = os.environ.get(key)
    os.environ[key] = "false"
    try:
        yield
    finally:
        if before is None:
            del os.environ[key]
        else:
            os.environ[key] = before


def _flat(rows: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """All values end to end, and each row's length."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return np.fromiter(chain.from_iterable(rows), np.int32, lengths.sum()), lengths


def _word_starts(encoding: "tokenizers.Encoding", words: list[str]) -> list[int]:
    firsts = {word: place for place, word in reversed(list(enumerate(encoding.word_ids)))}
    return [firsts.get(word, -1) for word in range(len(words))]


def conventions_of(name: str) -> State:
    """What only transformers knows of a tokenizer. Empty without it, or for a bare file."""
    path = stored_path(name)
    source = path.parent if path.name == "tokenizer.json" else name
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception:  # the libraries raise many kinds
        return {}
    return {
        "takes_types": "token_type_ids" in tokenizer.model_input_names,
        "pad_type": tokenizer.pad_token_type_id,
        "padding_side": tokenizer.padding_side,
        "cuts_left": tokenizer.truncation_side == "left",
        "marks_languages": hasattr(tokenizer, "tgt_lang"),
    }


def keep_loaded(name: str, tokenizer: TextTokenizer, is_pair: bool) -> None:
    """Spares `shared_tokenizer` a second load, here and in the processes that are forked later."""
    kept = _loaded[name, tokenizer.digest, is_pair] = copy.copy(tokenizer)
    del vars(kept)["_key"]  # this bound method would keep its dataset alive


@cache
def shared_tokenizer(
    name: str, max_length: int | None, digest: str | None, is_pair: bool, cuts_left: bool
) -> TextTokenizer:
    """The process's one tokenizer of this kind. The library's threads then stay off for good."""
    tokenizer = _loaded.get((name, digest, is_pair)) or TextTokenizer(
        name, max_length, is_pair=is_pair, cuts_left=cuts_left
    )
    if tokenizer.digest != digest:
        raise ConfigError(f"The tokenizer {name} has changed under the run.\nRestore it.")
    _for_good.enter_context(tokenizer.on_our_threads())
    return tokenizer


def portable(tokenizer: Location | None) -> str | None:
    """A path made absolute, so that a checkpoint works from any folder. A Hub name stays."""
    if tokenizer is None:
        return None
    path = stored_path(tokenizer)
    return str(path.resolve() if path.exists() else tokenizer)


def saved_path(name: Location, saved: str | None) -> Location:
    """The checkpoint's `saved` path, if `name` is the same file as seen from another folder."""
    is_missing = not stored_path(name).exists()
    return saved if saved and is_missing and Path(name).name == Path(saved).name else name


def one_tokenizer(states: list[State]) -> State:
    """The first of these tokenizers' states. Refuses them unless their ids mean the same."""
    first, *others = states
    for other in others:
        if all(other[key] != first[key] for key in ("fingerprint", "tokenizer")):
            raise ConfigError(
                "The parts of a mixture must be of one kind, but they have the tokenizers "
                f"{first['tokenizer']} and {other['tokenizer']}.\nSet one for all parts."
            )
    return first


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
