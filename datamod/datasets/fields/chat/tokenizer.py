"""The chat field's tokenizer, loaded by transformers for its chat template and special tokens."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

from datamod.aliases import Cell, State
from datamod.config.schema.base import Location
from datamod.datasets.column_names import is_hub_name
from datamod.datasets.fields.chat.templates import PlainTemplate, template_sources
from datamod.datasets.fields.chat.writing import Writer
from datamod.datasets.fields.tokens.tokenizer import Tokenizer, as_config_error, json_digest
from datamod.datasets.stored_paths import stored_path
from datamod.errors import ConfigError, import_extra
from datamod.system.cpus import usable_cpus

if TYPE_CHECKING:
    from tokenizers import Encoding
    from transformers import PreTrainedTokenizerBase

WAY_OUT = "Give the name of a model on the Hugging Face Hub, or a folder from save_pretrained."


class ChatTokenizer(Tokenizer):
    """The tokenizer `name`, or one that is `loaded` already, with its chat template."""

    def __init__(
        self,
        name: Location,
        template: Location | None,
        arguments: dict[str, Cell] | None,
        loaded: "PreTrainedTokenizerBase | None" = None,
    ) -> None:
        self._tokenizer = tokenizer = _plain(name, _load(name) if loaded is None else loaded)
        self._sources = template_sources(tokenizer, template)
        self._arguments = dict(arguments or {})
        if arguments and self._sources.default is None:
            raise ConfigError("dataset.template_args has no effect without a template.\nRemove it.")
        super().__init__(name, tokenizer.backend_tokenizer)
        self.added = set(tokenizer.added_tokens_decoder)
        # Any id can pad on the right, where no real token attends to it and no label counts.
        padding = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        self.pad_id = next(each for each in padding if each is not None)
        writing = [self._sources.default, self._arguments, tokenizer.bos_token, tokenizer.eos_token]
        self.fingerprint = json_digest([self._vocabulary, writing])
        self.digest = json_digest([self.fingerprint, self._sources, self._backend.to_str()])
        tool_use = self._sources.tool_use
        self.facts: State = {
            "vocab_size": self.vocab_size,
            "pad_id": self.pad_id,
            "fingerprint": self.vocabulary_digest,
            "templates": [self.fingerprint],
            "tool_templates": [json_digest(tool_use)] if tool_use else [],
        }

    def require_as_trained(self, fitted: State) -> None:
        for key in ("templates", "tool_templates"):
            if key in fitted and not {*self.facts[key]} <= {*fitted[key]}:
                raise ConfigError(
                    f"The tokenizer {self.name} has another vocabulary or chat template than the "
                    f"checkpoint's.\nUse the one that it was trained with, {fitted['tokenizer']}."
                )

    def writer(self, train_on: str, may_drop: Collection[str]) -> Writer:
        return Writer(self._tokenizer, self._sources, self._arguments, train_on, may_drop)

    @cached_property
    def plain(self) -> PlainTemplate:
        """A template that only puts the start and the end token around a text."""
        return PlainTemplate(self._tokenizer)

    def encode(self, texts: list[str]) -> list["Encoding"]:
        step = -(-len(texts) // (threads := usable_cpus()))
        runs = [texts[start : start + step] for start in range(0, len(texts), step)]
        with self.on_our_threads(), ThreadPoolExecutor(threads) as pool:
            return [encoding for run in pool.map(self._encode_run, runs) for encoding in run]

    def _encode_run(self, texts: list[str]) -> list["Encoding"]:
        """Encodes without adding special tokens, since the template has written them."""
        return list(self._backend.encode_batch(texts, add_special_tokens=False))


def _load(name: Location) -> "PreTrainedTokenizerBase":
    transformers = import_extra("transformers", "dataset=chat with dataset.tokenizer")
    path = stored_path(name)
    if not (path.exists() or is_hub_name(name)):
        raise ConfigError(f"dataset.tokenizer={name} does not exist.\n{WAY_OUT}")
    # The template and the special tokens are in the files beside it.
    source = (path.parent if path.is_file() else path) if path.exists() else name
    with as_config_error(f"Cannot load dataset.tokenizer={name}", WAY_OUT):
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def _plain(name: Location, tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
    """The tokenizer with its padding, truncation and dropout turned off."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"dataset.tokenizer={name} cannot tell which characters each token has.\n"
            "Use one that has a tokenizer.json."
        )
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return tokenizer
