"""Sequences under headers such as `>P01308 label=hormone family=insulin`."""

import re
from pathlib import Path

import numpy as np

import datamod


class FastaReader(datamod.DatasetReader):
    def __init__(self, options, context):
        self.files = [Path(options.path)]
        records = [
            each.partition("\n") for each in f"\n{self.files[0].read_text()}".split("\n>")[1:]
        ]
        self.sequences = ["".join(body.split())[: options.max_length] for _, _, body in records]
        tags = [dict(re.findall(r"(\w+)=(\S+)", header)) for header, _, _ in records]
        self.size = len(records)
        self.columns = {name: [each.get(name) for each in tags] for name in set().union(*tags)}
        if column := self.columns.get(options.label or "label"):
            self.labels = context.labels(column, options.num_classes)

    def fit(self, train):
        return {"alphabet": sorted({letter for row in train for letter in self.sequences[row]})}

    def dataset(self, fitted):
        ids = {letter: id for id, letter in enumerate(fitted["alphabet"], 2)}
        tokens = [np.array([ids.get(letter, 1) for letter in each], int) for each in self.sequences]
        label = {"label": self.labels.values} if self.labels else {}
        return datamod.sources.ArrayDataset(tokens=datamod.sources.Ragged(tokens), **label)

    def fields(self, fitted):
        tokens = datamod.FieldSpec("input", "tokens", (None,), codes=(len(fitted["alphabet"]) + 2,))
        return {"tokens": tokens, "label": datamod.FieldSpec("target")}
