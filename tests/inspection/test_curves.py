import re

import numpy as np
import pytest

from tests import samples
from tests.runs import build


def lines(page, kind):
    found = re.findall(rf'<polyline class="{kind}" points="(.*?)"', page)
    return [np.array([pair.split(",") for pair in each.split()], float) for each in found]


def test_a_window_and_its_target_make_one_line_in_the_labels_units():
    report = build(f"dataset=series {samples.series()} sampler=sequential").inspect()
    page = report.to_html()
    past, target = lines(page, "input")[0], lines(page, "target")[0]
    assert len(past) == 12 and (past[-1] == target[0]).all()
    loads = [samples.load(0, hour) for hour in range(15)]
    assert 1100 - 2 * np.r_[past, target[1:]][:, 1] == pytest.approx(loads, abs=0.2)
    assert "900 to 1100" in page and "a, 2024-01-01T11:00" in page


@pytest.mark.slow
def test_each_channel_of_a_clip_is_drawn():
    keys = f"{samples.audio_folder()} dataset.channels=2 sampler=sequential split.val=0"
    page = build(f"dataset=audio_folder {keys}").inspect().to_html()
    upper, lower, *others = lines(page, "input")
    assert len(others) == 22 and len(upper) < 1000
    assert 40 < np.ptp(upper[:, 1]) < 50 and upper[:, 1].max() < lower[:, 1].min()
    assert "a; 0.1 s, peak 0.5" in page and "a/00.wav" in page
