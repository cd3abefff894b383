"""A column of sliding windows over one array, such as a time series."""

import numpy as np

from datamod.indices import Indices


class Sliding:
    """A column whose row i is `steps[starts[i] : starts[i] + length]`. No row is stored."""

    def __init__(self, steps: np.ndarray, starts: Indices, length: int) -> None:
        self.steps, self.starts, self.length = np.ascontiguousarray(steps), starts, length

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> np.ndarray:
        start = self.starts[index]
        return self.steps[start : start + self.length].copy()

    def as_items(self) -> np.ndarray:
        """A view with the window at each step as one item, which NumPy gathers with one copy."""
        step = self.steps[:1].nbytes
        count = len(self.steps) - self.length + 1
        return np.ndarray(count, f"V{step * self.length}", self.steps, strides=(step,))
