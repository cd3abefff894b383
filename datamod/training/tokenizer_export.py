"""Saves the tokenizer beside a trained language model, so that `from_pretrained` finds both."""

import logging
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

from datamod.aliases import Config
from datamod.datasets.fields.chat.templates import template_sources
from datamod.datasets.stored_paths import stored_path
from datamod.pipeline.pipeline import DataPipeline

log = logging.getLogger("datamod")


def save_tokenizer(pipeline: DataPipeline, pretrained: str, folder: Path) -> None:
    """Saves dataset.tokenizer or dataset.processor, with the chat template that training used.

    Data that came as ids gets the pretrained model's own tokenizer, if the model has one.
    """
    data = pipeline.factory().data
    parts = data.members_or_self
    datasets = [keys for part in parts for keys in part.declared.values() or [part.option]]
    if processor := data.input.processor:
        chat = next(each for each in datasets if hasattr(each, "processor"))
        _save_named(chat, folder, processor.loaded)
    elif named := [each for each in datasets if getattr(each, "tokenizer", None)]:
        # A mixture's parts share a vocabulary, but only its chat datasets have a template.
        _save_named(max(named, key=lambda each: hasattr(each, "template")), folder)
    elif pretrained and not data.input_state.get("vocabulary"):
        with suppress(Exception):  # the libraries raise many kinds
            tokenizer = _load(pretrained)
            if len(tokenizer) > len(tokenizer.all_special_ids):  # it loads empty if it has no files
                tokenizer.save_pretrained(folder)


def _save_named(dataset: Any, folder: Path, processor: Any = None) -> None:
    try:
        tokenizer = copy(processor) if processor else _load(dataset.tokenizer)
        if hasattr(dataset, "template"):
            sources = zip(("default", "tool_use"), template_sources(tokenizer, dataset.template))
            defaults = _defaults(dataset.template_args or {})
            tokenizer.chat_template = {name: defaults + s for name, s in sources if s} or None
        tokenizer.save_pretrained(folder)
    except Exception as error:  # no error here is worth losing the trained model
        log.warning("dataset.tokenizer=%s is not saved in model/: %s", dataset.tokenizer, error)


def _load(name: str) -> Any:
    import transformers

    path = stored_path(name)
    if path.is_file() and path.name != "tokenizer.json":  # neighbouring files are not its own
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
    source = (path.parent if path.is_file() else path) if path.exists() else name
    return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def _defaults(arguments: Config) -> str:
    """Returns Jinja code that makes `arguments` the defaults of a chat template."""
    return "".join(
        f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n"
        for name, value in arguments.items()
    )
