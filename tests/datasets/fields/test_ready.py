import pyarrow as pa
import pytest

from datamod.datasets.fields.tokens.ready import ready_tokens
from datamod.errors import ConfigError


def read(allows_tags=False, **marks):
    marks = {name: pa.array([values]) for name, values in marks.items()}
    return ready_tokens("ids", pa.array([[5, 6, 7, 8]]), marks, "Row {}".format, allows_tags)


@pytest.mark.parametrize(
    ("marks", "breaks"),
    [
        ({"position_ids": [2, 3, 4, 5]}, []),
        ({"position_ids": [1, 1, 0, 1], "attention_mask": [0, 0, 1, 1]}, []),
        ({"seq_lengths": [2, 2], "attention_mask": [0, 1, 1, 1]}, [1]),
        ({"seq_lengths": [2, 1], "attention_mask": [0, 1, 1, 1]}, [2]),
        ({"seq_lengths": None}, []),
        ({"cu_seqlens": [0, 1, 4, 4]}, [1]),
        ({"seq_idx": [0, 0, 1, 2]}, [2, 3]),
    ],
)
def test_where_samples_begin(marks, breaks):
    assert read(**marks).breaks.tolist() == breaks


@pytest.mark.parametrize(
    ("marks", "words"),
    [
        ({"seq_lengths": [2, 1]}, "Row 0: seq_lengths does not divide its 4 tokens"),
        ({"cu_seqlens": [0, 5, 4]}, "does not divide"),
        ({"loss_mask": [0, 1, 1]}, "4 input_ids, but 3 values in loss_mask"),
        ({"loss_mask": [0, 0.5, 1, 1]}, "whole numbers"),
        ({"labels": [5, None, 7, 8]}, "labels has a gap"),
        ({"labels": [9, 3, 4, 2], "attention_mask": [1, 1, 0, 0]}, "labels where attention_mask"),
    ],
)
def test_marks_that_do_not_fit_are_refused(marks, words):
    with pytest.raises(ConfigError, match=words):
        read(allows_tags=True, **marks)
