"""What the parts of a mixture share is on one side of the split, and means one thing."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from datamod import DataPipeline
from datamod.errors import ConfigError
from tests import samples


def mixture(parts, **settings):
    return DataPipeline({"parts": parts}, batch_size=1000, num_workers=0, **settings)


def table(name, header, rows, **keys):
    samples.write_csv(f"{name}.csv", header, rows)
    return {"name": "table", "path": f"{name}.csv", **keys}


def visits(name, patients, **keys):
    rows = [(n / 7, patient, "xy"[n % 2]) for patient in patients for n in range(3)]
    return table(name, ["size", "patient", "label"], rows, **keys)


def every_row(data):
    (batch,) = data.loader("predict")
    return batch


@pytest.mark.parametrize(
    "split",
    [
        {"name": "group", "by": "patient", "test": 0.2},
        {"name": "kfold", "by": "patient", "fold": 2},
        {"name": "hash", "by": "patient"},
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_a_group_that_is_in_several_parts_is_on_one_side(split, seed):
    drawn = np.random.default_rng(seed).integers(60, size=(3, 30))
    parts = {name: visits(name, own) for name, own in zip("abc", drawn)}
    parts["c"]["split"] = split | {"seed": 9}
    data, patient = mixture(parts, split=split), drawn.repeat(3)
    rows = [data.indices(part) for part in ("train", "val", "test")]
    assert sorted(np.concatenate(rows)) == list(range(270))
    assert sum(len(set(patient[each])) for each in rows) == len(set(patient))
    assert 0.05 < len(rows[1]) / 270 < 0.4
    (resumed := mixture(parts, split=split)).resume(data.state_dict())
    assert resumed.indices("val").tolist() == rows[1].tolist()


def test_the_folds_of_shared_groups_hold_out_each_row_once():
    parts = {"a": visits("a", range(20)), "b": visits("b", range(10, 40))}
    folds = ({"name": "kfold", "by": "patient", "folds": 3, "fold": n} for n in range(3))
    held_out = [row for fold in folds for row in mixture(parts, split=fold).indices("val")]
    assert sorted(held_out) == list(range(150))


def test_a_group_that_one_parts_files_hold_out_is_trained_on_in_none():
    Path("b").mkdir()
    visits("b/train", range(30, 40)), visits("b/test", range(5))
    parts = {"a": visits("a", range(20)), "b": {"name": "table", "path": "b"}}
    data = mixture(parts, split={"name": "group", "by": "patient"})
    assert data.indices("test/a").tolist() == list(range(15))


@pytest.mark.parametrize("reader", ["text", "shards"])
@pytest.mark.parametrize("again", ["web/good.jsonl", "copy.jsonl"])
def test_the_rows_of_a_file_that_two_parts_read_are_on_one_side(reader, again):
    Path("web").mkdir()
    for name, first in (("all", 1), ("good", 101)):
        samples.write_jsonl(f"web/{name}.jsonl", ({"input_ids": [first + n]} for n in range(50)))
    shutil.copy("web/good.jsonl", "copy.jsonl")
    data = mixture({"a": {"name": "text", "path": "web"}, "b": {"name": reader, "path": again}})
    train, val = (next(iter(data.loader(part)))["tokens"].flatten() for part in ("train", "val"))
    assert len(train) + len(val) == 150 and not {*train.tolist()} & {*val.tolist()}


def test_an_image_that_two_parts_list_is_on_one_side():
    samples.image_folder()
    listed = [(f"images/a/{row:02}.png", "a") for row in range(0, 60, 3)]
    samples.write_csv("more.csv", ["path", "label"], listed)
    data = mixture(
        {name: {"name": "image_folder", "path": name} for name in ("images", "more.csv")}
    )
    val = data.indices("val")
    assert (val[val >= 60] - 60).tolist() == val[val < 20].tolist() != []


def test_a_shared_file_whose_rows_do_not_pair_off_is_refused():
    np.save("ids.npy", np.arange(400))
    parts = {n: {"name": "text", "path": "ids.npy", "window": w} for n, w in (("a", 4), ("b", 8))}
    with pytest.raises(ConfigError, match=r"parts a and b each make other rows of .*ids\.npy"):
        mixture(parts).indices("val")


@pytest.mark.parametrize("second", ["table", "shards"])
def test_tables_are_encoded_as_one_table_of_all_their_training_rows(second):
    rows = [(n * n / 7, ["oslo", "rome", "lima"][n // 15], "xy"[n % 2]) for n in range(45)]
    header = ["size", "town", "label"]
    records = [dict(reversed([*zip(header, row)])) for row in rows[20:]]
    b = {"name": second, "path": samples.write_jsonl("b.jsonl", records)}
    mixed = mixture({"a": table("a", header, rows[:20]), "b": b})
    split = {"name": "given", "val": mixed.indices("val").tolist()}
    whole = DataPipeline(table("whole", header, rows), split=split, batch_size=1000)
    torch.testing.assert_close(every_row(mixed), every_row(whole))
    assert mixed.info.categories == (4,)


def test_a_column_that_one_part_lacks_is_refused():
    a = table("a", ["size", "label"], [(n / 7, "xy"[n % 2]) for n in range(20)])
    b = table("b", ["size", "age", "label"], [(n / 7, n / 3, "xy"[n % 2]) for n in range(20)])
    with pytest.raises(ConfigError, match="part 2 learns from age, which part 1 lacks"):
        mixture({"a": a, "b": b}).loader("train")


def test_the_vocabulary_has_the_words_of_all_parts():
    texts = {"a": "red fox", "b": "blue fox"}
    parts = {
        name: table(name, ["text", "label"], [(text, "xy"[n % 2]) for n in range(10)])
        | {"name": "text"}
        for name, text in texts.items()
    }
    tokens = every_row(mixture(parts))["tokens"]
    assert (tokens[0].tolist(), tokens[10].tolist()) == ([4, 2], [3, 2])


def test_clips_of_other_lengths_and_rates_mix_at_one_rate():
    import soundfile

    for part, rate, count in (("a", 8000, 10), ("b", 16_000, 20)):
        for n in range(count):
            (folder := Path(part, "xy"[n % 2])).mkdir(parents=True, exist_ok=True)
            soundfile.write(folder / f"{n}.wav", samples.tone(400, 0.1 + count / 100, rate), rate)
    audio = every_row(mixture({n: {"name": "audio_folder", "path": n} for n in "ab"}))["audio"]
    assert audio.shape == (30, 1, 4800)
    torch.testing.assert_close(audio[0, :, 200:3000], audio[-1, :, 200:3000], atol=0.01, rtol=0)


def test_deep_images_have_one_scale():
    for part, white in (("a", 1000), ("b", 4000)):
        for n in range(10):
            (folder := Path(part, "xy"[n % 2])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.array([[0, 500], [900, white]], "u2")).save(folder / f"{n}.png")
    images = every_row(mixture({n: {"name": "image_folder", "path": n} for n in "ab"}))["image"]
    assert images[0, 0, 0, 1] == images[-1, 0, 0, 1] > 0
    assert images[0, 0, 1, 1] < 70 and images[-1, 0, 1, 1] > 245


@pytest.mark.parametrize("test", [0, 0.1])
def test_parts_are_cut_at_the_time_of_one_table_of_them_all(test):
    rows = [(day, "xy"[day % 2]) for days in (range(70), range(20), range(100)) for day in days]
    header, split = ["day", "label"], {"name": "time", "by": "day", "test": test}
    spans = {"a": rows[:70], "b": rows[70:90], "c": rows[90:]}
    mixed = mixture({name: table(name, header, own) for name, own in spans.items()}, split=split)
    whole = DataPipeline(table("whole", header, rows), split=split)
    for part in ("train", "val", "test"):
        assert mixed.indices(part).tolist() == whole.indices(part).tolist()


def test_names_and_numbers_of_classes_do_not_mix():
    numbered = table("b", ["size", "patient", "label"], [(n / 7, n, n % 2) for n in range(20)])
    with pytest.raises(ConfigError, match=r"a names its classes, such as 'x', but b numbers them"):
        mixture({"a": visits("a", range(9)), "b": numbered}).loader("train")


def test_the_tags_are_those_of_all_parts():
    parts = {
        name: table(name, ["size", "label"], [(n / 7, tags[n % 2]) for n in range(10)])
        for name, tags in {"a": ["b", "a|b"], "b": ["c|b", "d"]}.items()
    }
    data = DataPipeline({"parts": parts, "label_separator": "pipe"}, batch_size=20)
    assert data.info.classes == ["a", "b", "c", "d"]
    assert every_row(data)["label"][9:11].tolist() == [[1, 1, 0, 0], [0, 1, 1, 0]]


def test_a_second_label_has_the_classes_of_all_parts():
    parts = {"a": visits("a", ["p", "r"] * 3), "b": visits("b", ["q", "r"] * 3)}
    fields = {"size": "number", "label": "label", "patient": "label"}
    patients = every_row(DataPipeline({"parts": parts, "fields": fields}, batch_size=99))["patient"]
    assert patients[[0, 3, 18, 21]].tolist() == [0, 2, 1, 2]
