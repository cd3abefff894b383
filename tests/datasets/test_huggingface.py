import io
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from datamod import DataLoader, DataModule
from datamod.config.schema.files.arrays import HuggingFaceOptions
from datamod.datasets.fields.array import ArrayField
from datamod.datasets.presets.huggingface import HuggingFacePreset
from datamod.datasets.reader import ReadContext
from datamod.errors import ConfigError

datasets = pytest.importorskip("datasets")
PETS = datasets.ClassLabel(names=["dog", "cat"])


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", None)


@pytest.fixture
def on_disk(monkeypatch):
    monkeypatch.setattr("datamod.datasets.rows.huggingface.rows.MAX_HELD_BYTES", 0)


def rows(kinds=None, **columns):
    dataset = datasets.Dataset.from_dict(columns)
    return dataset.cast(datasets.Features({**dataset.features, **kinds})) if kinds else dataset


def read(dataset, context=None, **keys):
    path = f"data{len(list(Path().glob('data*')))}"
    dataset.save_to_disk(path)
    return HuggingFacePreset(HuggingFaceOptions(path=path, **keys), context or ReadContext())


def samples(source):
    return source.dataset(source.fit(np.arange(source.size)))


def picture(mode="RGB", size=(4, 3), colour=(1, 2, 3)):
    Image.new(mode, size, colour).save(content := io.BytesIO(), "PNG")
    return {"bytes": content.getvalue(), "path": None}


def pictures(*cells):
    features = datasets.Features({"img": datasets.Image(), "label": PETS})
    return datasets.Dataset.from_dict({"img": cells, "label": [0] * len(cells)}, features)


def test_splits_become_parts_and_hidden_labels_are_missing():
    def part(*labels):
        return rows({"label": PETS}, x=[[1.0, label] for label in labels], label=labels)

    parts = {"test": part(-1, -1), "validation": part(1), "train": part(0, 1, 1), "extra": part(0)}
    source = read(datasets.DatasetDict(parts))
    assert [each.tolist() for each in source.parts.values()] == [[0, 1, 2], [3], [4, 5]]
    assert source.labels.classes == ["dog", "cat"] and source.labels.missing.tolist() == [4, 5]
    assert source.column("split.by", "label").tolist() == ["dog", "cat", "cat", "cat", None, None]
    assert "extra" in source.notes[0]
    (batch,) = DataModule({"name": "huggingface", "path": "data0"}).val_dataloader()
    assert batch["x"].tolist() == [[1, 1]] and batch["label"].tolist() == [1]


def test_minus_one_is_a_class_if_training_has_it():
    assert read(rows(x=[0.5] * 4, y=[-1, 1] * 2)).labels.classes == [-1, 1]
    parts = {"train": rows(x=[0.5] * 2, y=[0, 1]), "test": rows(x=[0.5], y=[-1])}
    assert read(datasets.DatasetDict(parts)).labels.missing.tolist() == [2]


def test_an_empty_text_is_a_class_only_if_training_has_it():
    source = read(data := rows(x=[0.5] * 4, label=["a", "", None, "b"]))
    assert (source.labels.classes, source.labels.missing.tolist()) == (["", "a", "b"], [2])
    fitted = read(rows(x=[0.5] * 2, label=["a", "b"])).fit(None)
    assert read(data, ReadContext(fitted, ["a", "b"])).labels.missing.tolist() == [1, 2]


def test_any_negative_class_number_is_a_hidden_label():
    source = read(rows({"label": PETS}, x=[0.5] * 4, label=[0, -2, -100, 1]))
    assert source.labels.missing.tolist() == [1, 2]
    assert source.column("split.by", "label").tolist() == ["dog", None, None, "cat"]


def test_a_batch_is_one_read_and_rows_stay_on_disk(monkeypatch, on_disk):
    dataset = samples(read(rows(x=np.arange(80_000.0).reshape(80, -1), who=["a"] * 80)))
    sent = pickle.dumps(dataset)
    assert len(sent) < 20_000
    reads, parse = [], ArrayField.parse
    monkeypatch.setattr(ArrayField, "parse", lambda *given: reads.append(1) or parse(*given))
    first, _ = DataLoader(pickle.loads(sent), 40)
    assert len(reads) == 2 and set(first) == {"x"} and first["x"][3, 0] == 3000


@pytest.mark.parametrize("held", [0, 10_000])
def test_token_lists_are_padded_and_batched_by_length(monkeypatch, held):
    monkeypatch.setattr("datamod.datasets.rows.huggingface.rows.MAX_HELD_BYTES", held)
    tokens = [[n + 1] * n for n in range(6)]
    source = read(rows(text=["a"] * 6, input_ids=tokens, label=[0, 1] * 3))
    assert source.fields(source.fit(None))["input_ids"][:5] == ("input", "tokens", (None,), 0, (7,))
    for batching in (None, {"name": "token_budget", "max_tokens": 10}):
        dataset = {"name": "huggingface", "path": "data0"}
        data = DataModule(dataset, split={"val": 0}, batch_sampler=batching, collate="pad")
        batches = [batch["input_ids"] for batch in data.train_dataloader()]
        assert sorted(row[row > 0].tolist() for batch in batches for row in batch) == tokens
        assert {batch.dtype for batch in batches} == {torch.int64}


def test_token_lists_are_gathered_with_no_settings():
    read(rows(input_ids=[[5], [6, 7]], attention_mask=[[1], [1, 1]], label=[0, 1]))
    data = DataModule({"name": "huggingface", "path": "data0"}, split={"val": 0}, shuffle=False)
    (batch,) = loader = data.train_dataloader()
    assert batch["input_ids"].tolist() == [[5, 0], [6, 7]] and "gather" in loader.explain()
    assert batch["attention_mask"].tolist() == [[1, 0], [1, 1]]


def test_images_are_uint8_with_channels_first():
    source = read(pictures(picture(), picture("L", colour=9), picture("RGBA", colour=(0,) * 4)))
    (batch,) = DataLoader(samples(source), 3)
    assert source.declared["img"].kind == "image" and batch["img"].dtype == torch.uint8
    assert batch["img"].shape == (3, 3, 3, 4)
    assert batch["img"][:, :, 0, 0].tolist() == [[1, 2, 3], [9] * 3, [255] * 3]


def test_colour_is_not_lost_unasked():
    fitted = read(pictures(picture("L", colour=9))).fit(np.arange(1))
    context = ReadContext(fitted, PETS.names)
    with pytest.raises(ConfigError, match="row 0 of the column img is in colour"):
        read(pictures(picture()), context).dataset(fitted)[0]
    assert read(pictures(picture()), context, channels=1).dataset(fitted)[0]["img"].shape[0] == 1


def test_mixed_sizes_are_brought_to_one_unless_a_transform_does_that():
    mixed = pictures(picture(), picture(size=(9, 9)))
    assert samples(source := read(mixed))[0]["img"].shape == (3, 256, 256)
    assert "dataset.size" in source.notes[0]
    assert samples(read(mixed, size=5))[0]["img"].shape == (3, 5, 5)
    assert samples(read(mixed, ReadContext(resizes=True)))[1]["img"].shape == (3, 9, 9)


@pytest.mark.parametrize("content", [b"<html>", picture()["bytes"][:45], None], ids=range(3))
def test_a_bad_image_is_named(content):
    dataset = samples(read(pictures(picture(), content and {"bytes": content, "path": None})))
    with pytest.raises(ConfigError, match="Cannot read the image in row 1 of the column img"):
        dataset[1]


def test_a_checkpoints_classes_keep_their_numbers():
    data = rows({"label": PETS}, x=[0.5, 1], label=[0, 1])
    fitted = read(data.cast_column("label", datasets.ClassLabel(names=["cat", "dog"]))).fit(None)
    context = ReadContext(fitted, ["cat", "dog"])
    assert read(data, context).labels.values.tolist() == [1, 0]
    assert read(rows(x=[0.5]), context, label="label").labels is None


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"sentence": ["a"], "label": [0], "idx": [0]}, "dataset.fields={sentence:text"),
        ({"a": [0.5], "b": [0.5], "label": [0]}, "not clear which"),
        ({"x": [[0.5], None]}, "no value in row 1"),
        ({"input_ids": [[1], [-1]]}, "Row 1: input_ids holds -1"),
    ],
)
def test_unusable_columns_are_refused(columns, message):
    with pytest.raises(ConfigError, match=message):
        read(rows(**columns))


def test_a_name_goes_to_the_library_and_a_wrong_path_does_not(monkeypatch):
    asked = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, **k: asked.append((a, k)) or {"train": rows(x=[0.5])}
    )
    option = HuggingFaceOptions(path="org/name", subset="small", revision="v1")
    assert HuggingFacePreset(option, ReadContext()).size == 1
    with pytest.raises(ConfigError, match="is not a folder"):
        HuggingFacePreset(HuggingFaceOptions(path="./gone"), ReadContext())
    assert asked == [(("org/name", "small"), {"revision": "v1"})]


def test_a_cut_folder_is_named():
    rows(x=[0.5]).save_to_disk("data")
    (file,) = Path("data").glob("*.arrow")
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(ConfigError, match=r"Cannot load dataset.path=data"):
        HuggingFacePreset(HuggingFaceOptions(path="data"), ReadContext())


def shards(urls):
    import webdataset

    return webdataset.WebDataset(urls, shardshuffle=False).decode().to_tuple("npy", "cls")


def test_webdataset_shards_arrive_once_through_two_workers():
    pytest.importorskip("webdataset")
    for shard in range(4):
        with tarfile.open(f"shard-{shard}.tar", "w") as archive:
            for number in range(5 * shard, 5 * shard + 5):
                np.save(f"{number}.npy", np.float32([number]))
                Path(f"{number}.cls").write_text(str(number % 2))
                archive.add(f"{number}.npy"), archive.add(f"{number}.cls")
    source = {"_target_": f"{__name__}.shards", "urls": "shard-{0..3}.tar"}
    data = DataModule({"name": "custom", "source": source}, batch_size=4, num_workers=2)
    seen = torch.cat([inputs for inputs, _ in data.train_dataloader()])
    assert sorted(seen.flatten().tolist()) == list(range(20))


def test_a_dataset_that_is_saved_again_gives_no_other_rows(request):
    held = samples(read(rows(x=[[1.0], [2.0]], label=[0, 1])))
    request.getfixturevalue("on_disk")
    dataset = samples(HuggingFacePreset(HuggingFaceOptions(path="data0"), ReadContext()))
    assert dataset[0]["x"] == 1
    rows(x=[[2.0], [1.0], [3.0]], label=[1, 0, 1]).save_to_disk("data0")
    assert held[0]["x"] == 1 and held[0]["label"] == 0
    with pytest.raises(ConfigError, match=r"data0.*arrow has changed"):
        dataset[0]


def test_a_folder_with_unfinished_files_is_refused():
    Path("out/_temporary").mkdir(parents=True)
    for name in ("out/0.parquet", "out/_temporary/0.parquet"):
        rows(x=[[1.0], [2.0]], label=[0, 1]).to_parquet(name)
    with pytest.raises(ConfigError, match=r"unfinished.*_temporary"):
        HuggingFacePreset(HuggingFaceOptions(path="./out"), ReadContext())


def test_an_image_with_a_large_profile_is_read():
    Image.new("RGB", (1, 1), (1, 2, 3)).save(png := io.BytesIO(), "PNG", icc_profile=bytes(2 << 20))
    dataset = samples(read(pictures({"bytes": png.getvalue(), "path": None})))
    assert dataset[0]["img"].flatten().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"idx": [0], "label": [0]}, "not clear which"),
        ({"tokens": [["a"]], "ner_tags": [[1]]}, "the texts in tokens would be in no sample"),
        ({"x": [[0.5]], "caption": ["a"]}, r"the texts in caption .*\n.*dataset.drop=\[caption\]"),
        ({"input_ids": [[5]], "images": [[picture()]]}, "the media in images"),
        ({"input_ids": [[5], [6]], "labels": [[5], None]}, "labels has no value in row 1"),
    ],
)
def test_a_guess_that_would_lose_content_is_refused(columns, message):
    with pytest.raises(ConfigError, match=message):
        read(rows(**columns))


def test_a_named_input_and_a_column_of_parts_are_obeyed():
    source = read(rows(x=[[0.5]] * 2, text=["a"] * 2, split=["test", "train"], y=[0, 1]), input="x")
    assert source.column_use({}) == (["x"], ["y"], ["text", "split"])
    assert [each.tolist() for each in source.parts.values()] == [[1], [], [0]]


def test_a_mask_takes_the_loss_off_rows_that_stay_on_disk(on_disk):
    source = read(rows(input_ids=[[5, 6, 7]], labels=[[5, 6, 7]], completion_mask=[[0, 0, 1]]))
    assert samples(source)[0]["labels"].tolist() == [-100, -100, 7] and source.corrected


@pytest.mark.parametrize("held", [0, 10_000])
def test_any_fields_can_be_declared(monkeypatch, held):
    monkeypatch.setattr("datamod.datasets.rows.huggingface.rows.MAX_HELD_BYTES", held)
    more = {"caption": ["a b", "b"], "age": [1.0, 3.0], "note": ["x", None]}
    datasets.concatenate_datasets(
        [pictures(picture(), picture()), rows(**more)], axis=1
    ).save_to_disk("d")
    fields = {"img": "image", "caption": "text", "age": "features", "note": "raw", "label": "label"}
    dataset = {"name": "huggingface", "path": "d", "fields": fields}
    (batch,) = DataModule(dataset, split={"val": 0}, shuffle=False).train_dataloader()
    assert batch["img"].shape == (2, 3, 3, 4) and batch["caption"].tolist() == [[3, 2], [2, 0]]
    assert batch["age"]["numeric"].tolist() == [[-1], [1]] and batch["note"] == ["x", None]


@pytest.mark.parametrize("others", [[], [picture()]], ids=["all", "some"])
def test_an_image_that_a_cell_only_names_is_part_of_the_identity(others):
    Image.new("RGB", (4, 3), (1, 2, 3)).save(file := Path("a.bmp").resolve())
    data = pictures({"bytes": None, "path": str(file)}, *others)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets, "load_dataset", lambda *a, **k: {"train": data})
        source = HuggingFacePreset(HuggingFaceOptions(path="org/name"), ReadContext())
    before = list(source.fingerprint())
    assert samples(source)[0]["img"][:, 0, 0].tolist() == [1, 2, 3]
    Image.new("RGB", (4, 3)).save(file)
    assert list(source.fingerprint()) != before


def test_nested_lists_and_tensors_keep_their_shape():
    values = np.arange(24).reshape(2, 3, 4)
    data = rows({"y": datasets.Array2D((3, 4), "int16")}, x=values.tolist(), y=values.tolist())
    (batch,) = DataLoader(samples(read(data, input="x")), 2)
    assert batch["x"].tolist() == batch["y"].tolist() == values.tolist()
