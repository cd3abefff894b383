"""Each fault is planted, and seen to be reported."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from torch.utils import data

from datamod import transforms
from datamod.errors import ConfigError
from datamod.inspection import inspected
from datamod.sources import ArrayDataset, Ragged
from tests import near_copies, samples
from tests.inspection.support import (
    ROWS,
    Noisy,
    Opaque,
    Stream,
    arrays,
    codes,
    features,
    gaps,
    inspect,
    inspect_config,
    remarks,
    twins,
)
from tests.support import ROOT

LAST_40 = {"name": "given", "val": list(range(160, ROWS))}
SORTED = np.arange(ROWS) // 100


class Broken(Opaque):
    def __getitem__(self, row):
        if row % 10 == 3:
            raise OSError("cut short")
        return self.inner[row]


class Frozen(data.Sampler):
    def __init__(self, source):
        self.count = len(source)

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(np.random.default_rng(0).permutation(self.count).tolist())


class Unseeded(Frozen):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(self.count).tolist())


class Short(Frozen):
    def __iter__(self):
        return iter(np.random.permutation(self.count)[:-50].tolist())


class Once(Stream):
    is_spent = False

    def __iter__(self):
        was_spent, self.is_spent = self.is_spent, True
        return iter(()) if was_spent else super().__iter__()


def with_copies(count=3):
    x = features()
    x[-count:] = x[:count]
    return arrays(x)


def with_nan():
    x = features()
    x[7, 2] = np.nan
    return arrays(x)


def pictures():
    images, labels = samples.pictures(8)
    return ArrayDataset(image=images[:, None], label=labels)


def overlapping():
    whole = arrays()
    return {"train": data.Subset(whole, range(150)), "val": data.Subset(whole, range(140, ROWS))}


def ids_as_categories():
    rows = [(n + 0.5, f"u{n // 2}", "ab"[n % 2]) for n in range(ROWS)]
    samples.write_csv("t.csv", ["size", "user", "label"], rows)
    return inspect({"name": "table", "path": "t.csv", "categorical": "user"}, split=LAST_40)


def sharded():
    whole = arrays()
    return inspect(whole, 4, split=0, sampler=data.DistributedSampler(whole, 2, 0))


SCALE = transforms.Normalize(0.5, 0.25)
FAULTS = {
    "shared_rows identical_samples": lambda: inspect(overlapping()),
    "identical_samples": lambda: inspect(with_copies(), split=LAST_40),
    "similar_samples": lambda: inspect(near_copies.texts(), batch_size=4),
    "shared_groups": lambda: inspect(arrays(user=np.arange(ROWS) // 5), group="user"),
    "shared_time": lambda: inspect(arrays(day=np.arange(ROWS)), time="day"),
    "class_not_in_train": lambda: inspect(
        arrays(label=np.r_[np.arange(190) % 2, [2] * 10]), split=LAST_40
    ),
    "class_not_drawn": lambda: inspect(arrays(), sampler={"name": "weighted", "weights": {1: 0}}),
    "row_dominates": lambda: inspect(
        arrays(), split=LAST_40, sampler={"name": "weighted", "weights": [100] + [1] * 199}
    ),
    "one_class_batches": lambda: inspect(arrays(label=SORTED), shuffle=False),
    "wrong_length": lambda: inspect(arrays(), sampler=Short),
    "not_finite": lambda: inspect(with_nan()),
    "dtype_differs scaling_differs": lambda: inspect(pictures(), transform={"train": SCALE}),
    "scaling_differs": lambda: inspect(
        pictures(), transform={"train": SCALE, "eval": transforms.Normalize(0.1, 0.25)}
    ),
    "no_batches": lambda: inspect({"train": Stream(arrays()), "val": Stream([])}),
    "empty_rank": lambda: inspect(arrays(), 8, split={"val": 4}),
    "stream_not_sharded": lambda: inspect(Stream(arrays()), 2),
    "sharded_sampler": sharded,
    "mostly_unseen": ids_as_categories,
    "validation_varies resume_differs": lambda: inspect(Noisy(arrays())),
    "epochs_repeat": lambda: inspect(arrays(), sampler=Frozen),
    "one_epoch_only": lambda: inspect(Once(arrays())),
    "resume_differs": lambda: inspect(arrays(), sampler=Unseeded),
    "read_error": lambda: inspect(Broken(arrays()), num_classes=0),
    "loader_warning": lambda: inspect(Stream(arrays()), num_workers=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("expected", FAULTS)
def test_a_planted_fault_is_reported_with_a_way_out(expected):
    report = FAULTS[expected]()
    assert codes(report) == set(expected.split())
    for finding in report.findings:
        assert finding.message and finding.way_out
        assert finding.code in str(report) and finding.code in report.to_html()


def test_every_code_is_planted_and_documented():
    source = "".join(
        path.read_text("utf-8") for path in (ROOT / "datamod/inspection").rglob("*.py")
    )
    found = {
        kind: set(re.findall(rf'\.{kind}\(\s*"(\w+)"', source)) for kind in ("finding", "remark")
    }
    assert found["finding"] == set(" ".join(FAULTS).split())
    page = (ROOT / "docs/inspect.md").read_text("utf-8")
    for kind, title in (("finding", "Findings"), ("remark", "Remarks")):
        section = page.split(f"\n## {title}\n")[1].split("\n## ")[0]
        assert set(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) == found[kind]


def test_copies_are_counted_in_samples_that_must_be_read():
    report = inspect(Opaque(with_copies(5)), split=LAST_40)
    assert twins(report) == [5] and "identical samples" not in gaps(report)
    assert codes(report) == {"identical_samples"}


def test_a_copy_is_found_whatever_its_label_and_id():
    dataset = arrays(with_copies(1).columns["x"], id=np.arange(ROWS))
    report = inspect(dataset, split=LAST_40)
    assert "such as rows 199 and 0" in report.findings[0].message


def test_copied_files_are_named():
    path = samples.image_folder()
    shutil.copytree("images", "all/train")
    Path("all/val/a").mkdir(parents=True)
    shutil.copy("images/a/03.png", "all/val/a/copy.png")
    (finding,) = inspect_config("dataset=image_folder", path.replace("images", "all")).findings
    assert "val/a/copy.png" in finding.message and "train/a/03.png" in finding.message


def test_copied_sequences_are_found_but_not_reordered_ones():
    rows = [np.random.default_rng(n).integers(1, 999, 5 + n % 9) for n in range(ROWS)]
    rows[-4:] = [*rows[:3], rows[3][::-1]]
    report = inspect(arrays(Ragged(rows)), split=LAST_40)
    assert twins(report) == [3] and codes(report) == {"identical_samples"}


def test_one_stream_given_twice_is_found():
    report = inspect({"train": Stream(arrays()), "val": Stream(arrays())})
    assert codes(report) == {"identical_samples"}


@pytest.mark.parametrize("width", [1, 3, 8])
def test_samples_that_are_equal_by_chance_are_only_a_remark(width):
    report = inspect(arrays(np.random.default_rng(0).integers(0, 2, (ROWS, width))))
    assert not report.findings and "equal_samples" in remarks(report)


def test_partial_comparisons_say_so(monkeypatch):
    monkeypatch.setattr(inspected, "SCANNED_BYTES", 2400)
    monkeypatch.setattr(inspected, "READ_SAMPLES", 32)
    assert "100 of 200 rows" in gaps(inspect(arrays()))["identical samples"]
    assert "64 of 200 samples" in gaps(inspect(Opaque(arrays())))["identical samples"]


def test_nan_in_samples_that_must_be_read_is_found_in_batches():
    assert codes(inspect(Opaque(with_nan()), batch_size=100)) == {"not_finite"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "column", "of"), [("group", "town", "groups"), ("time", "day", "time")]
)
def test_the_splits_own_column_is_judged_unasked(split, column, of):
    table = "dataset=table", samples.table(), "dataset.label=label"
    report = inspect_config(*table, f"split={split}", f"split.by={column}")
    assert not report.findings
    assert {"of": of, "by": column, "between": ["train", "val"], "rows": 0} in report.to_dict()[
        "overlap"
    ]
    assert f"--{split} COLUMN" in gaps(inspect_config(*table))[f"shared {split}"]
    (finding,) = inspect_config(*table, **{split: column}).findings
    assert f"split={split} split.by={column}" in finding.way_out


def test_rows_without_a_group_are_no_group():
    user = np.where(np.arange(ROWS) % 2, np.arange(ROWS), np.nan)
    report = inspect(arrays(user=user), group="user", transform={"train": dict, "eval": dict})
    assert "shared_groups" not in codes(report) and "100 rows" in gaps(report)["shared group"]


def test_a_wrong_column_is_a_fault_in_the_arguments():
    with pytest.raises(ConfigError, match=r"--group=twon[\s\S]*town"):
        inspect_config("dataset=table", samples.table(), "dataset.label=label", group="twon")


class Augmenting(Opaque):
    def __getitem__(self, row):
        return self.inner[row] | {"x": self.inner[row]["x"] + np.random.random()}


@pytest.mark.parametrize(
    ("code", "make"),
    [
        ("fixed_order", lambda: inspect(arrays(), sampler="sequential")),
        ("imbalance", lambda: inspect(arrays(label=(np.arange(ROWS) < 10) * 1))),
        ("random_validation", lambda: inspect(Augmenting(arrays()))),
        ("rows_dropped", lambda: inspect(arrays(), batch_size=100, drop_last=True)),
        ("samples_skipped", lambda: inspect(Broken(arrays()), on_error="skip")),
    ],
)
def test_what_may_be_intended_is_a_remark(code, make):
    report = make()
    assert code in remarks(report) and not report.findings


def test_texts_that_differ_in_rare_words_are_no_copies():
    rows = [(f"the word{n} of name{n}", "pn"[n % 2]) for n in range(ROWS)]
    samples.write_csv("t.csv", ["text", "label"], rows)
    assert twins(inspect({"name": "text", "path": "t.csv", "min_count": 2})) == [0]


def test_samples_that_augment_themselves_are_not_compared():
    class Erasing(Opaque):
        def __getitem__(self, row):
            return self.inner[row]["x"] * (np.random.random() < 0.5)

    report = inspect(Erasing(arrays()))
    assert not report.findings and "from read to read" in gaps(report)["identical samples"]
