"""A small corpus of compressed JSON Lines files, and a tokenizer for it."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa

WORDS = [f"w{number}" for number in range(200)]
PACKED = "dataset=shards dataset.tokenizer=words.json dataset.end_token=END dataset.pack=64"


def write(files, documents=40):
    """Writes words.json and the files in web/, and returns those."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: number for number, word in enumerate(["END", "UNK", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "UNK"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("words.json")
    Path("web").mkdir()
    random, paths = np.random.default_rng(0), [Path(f"web/{n:03}.jsonl.zst") for n in range(files)]
    for path in paths:
        texts = (" ".join(random.choice(WORDS, n)) for n in random.integers(5, 60, documents))
        with pa.output_stream(path) as file:
            file.write("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    return paths
