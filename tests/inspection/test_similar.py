from pathlib import Path

import numpy as np
import pytest

from datamod.inspection.checks.duplicates import similar
from datamod.sources import ArrayDataset
from tests.inspection.support import codes, gaps, inspect, inspect_config
from tests.near_copies import EDITS, picture, reworded, text
from tests.samples import write_jsonl


def near(report):
    return [each["rows"] for each in report.to_dict()["overlap"] if each["of"] == "near copies"]


@pytest.mark.slow
def test_near_copies_of_images_are_counted_and_shown_apart_from_exact_ones():
    test = [*(edit(picture(seed)) for seed, edit in enumerate(EDITS)), picture(4), picture(50)]
    for part, images in {"train": map(picture, range(12)), "test": test}.items():
        Path(f"photos/{part}/all").mkdir(parents=True)
        for number, image in enumerate(images):
            image.save(f"photos/{part}/all/{number:02}.png")
    report = inspect_config("dataset=image_folder", "dataset.path=photos", "split.val=0")
    assert codes(report) == {"identical_samples", "similar_samples"}
    assert near(report) == [4]
    assert "'test/all/00.png' and 'train/all/00.png'" in report.findings[1].message
    pairs = report.to_html().partition("<h2>Near copies")[2].partition("</section>")[0]
    assert pairs.count("<img") == 8


@pytest.mark.slow
def test_the_way_out_clears_the_finding():
    write_jsonl("train.jsonl", [{"text": text(seed)} for seed in range(30)])
    write_jsonl("test.jsonl", [{"text": "<b> " + reworded(text(0))}, {"text": text(50)}])
    given = ["dataset=text", "dataset.path=t*.jsonl", "split.val=0"]
    report = inspect_config(*given)
    assert "similar_samples" in codes(report)
    assert text(0) in report.to_html() and "<b>" not in report.to_html()
    report = inspect_config(*given, "split=group", "split.by=similar")
    assert near(report) == [0]
    assert not {"similar_samples", "shared_groups", "read_error"} & codes(report)


@pytest.mark.slow
def test_large_data_is_searched_only_on_request(monkeypatch):
    monkeypatch.setattr(similar, "_MOST_ROWS", 10)
    images = np.stack([*map(picture, range(11)), EDITS[0](picture(0))])
    given = ArrayDataset(image=images), {"name": "given", "val": [10, 11]}
    assert "--group similar" in gaps(inspect(given[0], split=given[1]))[similar.WHAT]
    assert near(inspect(given[0], group="similar", split=given[1])) == [1]
