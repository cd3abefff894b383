import numpy as np
import pytest
import sklearn
from sklearn.model_selection import StratifiedGroupKFold

from datamod.epoch import group_folds

RELEASE = tuple(map(int, sklearn.__version__.split(".")[:2]))


@pytest.mark.skipif(not (1, 8) <= RELEASE <= (1, 9), reason="other releases may give other folds")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("folds", [2, 5, 10])
@pytest.mark.parametrize("classes", [1, 2, 7, 20])
def test_the_folds_are_scikit_learns_also_where_rounding_settles_ties(folds, classes, monkeypatch):
    monkeypatch.setattr(group_folds, "_CELLS", 50)
    rng, rows = np.random.RandomState(classes), np.arange(240)
    for groups in (rows // 8, rng.randint(0, 30, 240) * 3):
        for labels in (rows % classes, groups % classes, rng.randint(0, classes, 240) * 2):
            expected = np.empty(240, int)
            splitter = StratifiedGroupKFold(folds, shuffle=True, random_state=3)
            for fold, (_, val) in enumerate(splitter.split(rows, labels, groups)):
                expected[val] = fold
            found = group_folds.stratified_group_folds(labels, groups, folds, 3)
            assert np.array_equal(found, expected)
