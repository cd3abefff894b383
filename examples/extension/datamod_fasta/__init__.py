"""Adds dataset=fasta and sampler=one_each. The checks import this module, so it has no torch."""

from dataclasses import dataclass

import datamod


@dataclass
class FastaOptions(datamod.DatasetOptions):
    max_length: int = 512


@dataclass
class OneEachOptions(datamod.Options):
    by: str | None = None

    def faults(self, key):
        if self.by is None:
            yield f"{key}=one_each needs a column.\nName the one with the groups in {key}.by."


datamod.register("dataset", "fasta", FastaOptions, "datamod_fasta.reader:FastaReader")
datamod.register("sampler", "one_each", OneEachOptions, "datamod_fasta.sampler:OneEach")
