"""The forms of input that the field `text` reads, and checks that its keys suit the form."""

from datamod.config.schema.files.texts import TextKeys
from datamod.datasets.fields.base import FieldContext
from datamod.datasets.fields.tokens.ready import mark_names, role_of
from datamod.errors import ConfigError, show

# For each form: what messages call it, and the keys beside max_length that apply to it.
FORMS = {
    "words": ("texts that are cut into words", ("vocab_size", "min_count", "lowercase")),
    "pretrained": ("texts that a tokenizer cuts", ("tokenizer", "end_token", "prefix")),
    "ids": ("ready token ids", ("vocab_size", "marks", "keep_padding")),
}


def require_support(options: TextKeys, context: FieldContext, has_tokenizer: bool) -> None:
    """Refuses pairs, tags and targets that lack a tokenizer, or that are to be packed."""
    uses = {
        "a pair of texts": options.columns is not None,
        "words with tags": options.tags is not None,
        "a target text": options.target,
    }
    if (what := next((what for what, is_so in uses.items() if is_so), None)) is None:
        return
    if context.packs:
        raise ConfigError(
            f"dataset.pack is for predicting each next token, but the field {context.name} is "
            f"{what}.\nRemove it; batch_sampler=bucket also saves padding."
        )
    if not has_tokenizer:
        raise ConfigError(
            f"The field {context.name} is {what}, which needs a tokenizer.\n"
            f"Name one with {context.key('tokenizer')}."
        )


def check_form(
    form: str, options: TextKeys, context: FieldContext, column: str, has_end: bool
) -> None:
    """Refuses keys that would have no effect, and a checkpoint of another form."""
    what, applying = FORMS[form]
    saved, unset = context.saved, TextKeys()
    if saved is not None and ("vocabulary" in saved) != (form == "words"):
        then = FORMS["words"][0] if "vocabulary" in saved else "a tokenizer's ids"
        raise ConfigError(
            f"The column {column} holds {what}, but the checkpoint was trained on "
            f"{then}.\nGive it data of that form."
        )
    if context.packs and form == "words":
        raise ConfigError(
            f"dataset.pack has no effect on {what}.\nName a tokenizer with "
            f"{context.key('tokenizer')}, or remove it."
        )
    for key in sorted({key for _, keys in FORMS.values() for key in keys} - {*applying}):
        if (value := getattr(options, key)) not in (getattr(unset, key), []):
            raise ConfigError(
                f"{context.key(key)}={show(value)} has no effect on {what}.\nRemove it."
            )
    if options.end_token is not None and not has_end:
        raise ConfigError(
            f"{context.key('end_token')} has no effect without dataset.pack.\nRemove it."
        )


def mark_columns(options: TextKeys, context: FieldContext, own: list[str]) -> list[str]:
    """The columns of labels and masks that go with the stored token ids in the columns `own`."""
    names, key = context.rows.names, context.key("marks")
    if options.marks is None:
        with_loss = context.packs or context.name == "input_ids"
        return [name for name in mark_names(names.names, with_loss) if name not in own]
    found = names.find_all(key, options.marks, context.run)
    if unknown := [name for name in found if role_of(name) is None]:
        raise ConfigError(
            f"{key} names {unknown[0]}, which is no usual name of labels, a mask or a pack's "
            "bounds.\nRename the column, such as to loss_mask or seq_lengths."
        )
    return found
