"""Each epoch draws one row of every group, so that large families do not crowd out small ones."""

import numpy as np

from datamod.samplers import ArraySampler


class OneEach(ArraySampler):
    def __init__(self, options, rows):
        self.by, self.groups = options.by, rows.column(options.by)

    def __len__(self):
        return len(set(self.groups))

    def order(self, key):
        shuffled = np.random.default_rng(key).permutation(len(self.groups))
        firsts = np.unique(self.groups[shuffled], return_index=True)[1]
        return shuffled[np.sort(firsts)]

    def describe(self):
        return f"one_each({len(self)} groups by {self.by})"
