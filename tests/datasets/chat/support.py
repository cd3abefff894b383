from itertools import groupby

from datamod import DataModule
from tests import samples, tiny_lm


def user(text, **more):
    return {"role": "user", "content": text, **more}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def data_of(source, own_template=tiny_lm.TEMPLATE, loader=None, **keys):
    """`source` is a file, or its records."""
    path = source if isinstance(source, str) else samples.write_jsonl("chats.jsonl", source)
    if "tokenizer" not in keys:
        keys["tokenizer"] = tiny_lm.save_tokenizer("tiny" if own_template else "base", own_template)
    dataset = {"name": "chat", "path": path, **keys}
    return DataModule(dataset, split={"val": 0}, **loader or {}).pipeline.factory().data


def marked(data, row=0):
    """The row's text, with what is trained on in « »."""
    sample = data.dataset[row]
    pairs = list(zip(sample["input_ids"].tolist(), sample["labels"].tolist()))
    assert all(label in (token, -100) for token, label in pairs)
    runs = groupby(pairs, lambda pair: pair[1] != -100)
    texts = [(data.reader.decode([token for token, _ in run]), trains) for trains, run in runs]
    return "".join(f"«{text}»" if trains else text for text, trains in texts)
