import base64
import io
import re

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor

from datamod import DataModule, transforms
from tests import samples

pytestmark = pytest.mark.slow


def page_of(dataset, step):
    transform = {"train": step}
    report = DataModule(dataset, transform=transform, num_workers=0, batch_size=8).inspect()
    assert not [each for each in report.findings if each.code != "dtype_differs"]
    return report.to_html()


def pictures_in(page):
    for png in re.findall('base64,(.*?)"', page):
        yield np.asarray(Image.open(io.BytesIO(base64.b64decode(png)))).astype(int)


def legend_of(page):
    found = re.findall('background: (#.*?)"></i>(.*?)<', page)
    return {name: np.array(ImageColor.getrgb(colour)) for colour, name in found}


def test_masks_are_drawn_where_the_flipped_image_has_them():
    samples.segmentation()
    dataset = {"name": "segmentation", "path": "scenes", "classes": ["none", "<red>", "green"]}
    page = page_of(dataset, transforms.RandomHorizontalFlip(1))
    legend = legend_of(page)
    assert list(legend) == ["none", "&lt;red&gt;", "green"]
    tinted = 0.55 * np.array([220, 20, 20]) + 0.45 * legend["&lt;red&gt;"]
    areas = [(np.abs(each - tinted).max(2) < 20) for each in pictures_in(page)]
    assert sum(area[:, 128:].mean() > 0.25 for area in areas) > 12
    assert not any(area[:, :120].any() for area in areas)
    assert "transform.train=RandomHorizontalFlip" in page and "transform=none" not in page


def test_boxes_are_drawn_around_what_the_flipped_image_shows():
    samples.coco()
    page = page_of({"name": "coco", "path": "scenes"}, transforms.RandomHorizontalFlip(1))
    colour, drawn = legend_of(page)["green"], 0
    for picture in pictures_in(page):
        line = np.argwhere((picture == colour).all(2))
        inside = np.argwhere((picture[..., 1] > 120) & (picture[..., [0, 2]].max(2) < 60))
        if len(line):
            drawn += 1
            assert line.min(0) == pytest.approx(inside.min(0), abs=3)
            assert line.max(0) == pytest.approx(inside.max(0), abs=3)
    assert drawn == page.count('title="red, green"') > 12 and "(nothing)" in page


def mixed(batch):
    shares = torch.nn.functional.one_hot(batch["label"], 3).float()
    return batch | {"label": 0.7 * shares + 0.3 * shares.roll(1, 1)}


def test_a_mixed_image_is_captioned_with_both_classes():
    samples.image_folder()
    dataset, transform = (
        {"name": "image_folder", "path": "images"},
        {"train": mixed, "per": "batch"},
    )
    page = DataModule(dataset, transform=transform, num_workers=0).inspect().to_html()
    captions = re.findall(r'>70% (\w)</div><div title="30% (\w)">.*?>(\w)/', page)
    assert set(captions) == {("a", "b", "a"), ("b", "c", "b"), ("c", "a", "c")}
