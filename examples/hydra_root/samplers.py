from torch.utils.data import Sampler


class Backwards(Sampler):
    """Every `step`-th row, from the last."""

    def __init__(self, rows, step=1):
        self.positions = range(len(rows) - 1, -1, -step)

    def __iter__(self):
        return iter(self.positions)

    def __len__(self):
        return len(self.positions)
