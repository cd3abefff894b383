"""The handwritten digits that come with scikit-learn (Alpaydin and Kaynak, UCI; CC BY 4.0)."""

import numpy as np

from datamod.sources import ArrayDataset


def load_digits() -> ArrayDataset:
    """1,797 samples of (image, label): a 1×8×8 float32 image in [0, 1], and its digit."""
    from sklearn import datasets

    digits = datasets.load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    return ArrayDataset(images, digits.target.astype(np.int64))
