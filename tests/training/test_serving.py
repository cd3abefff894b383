"""`datamod.load` beside `datamod predict` and the loaders, which are its oracles."""

import csv
import datetime as dt
import json
import os
import pickle
import random
import shutil
from contextlib import chdir
from decimal import Decimal
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from PIL import Image

import datamod
from datamod.datasets.fields import features
from datamod.datasets.ready.digits import load_digits
from datamod.errors import ConfigError
from tests import runs, samples, tiny_encoders, tiny_lm, tiny_vlm

BRIEFLY = "trainer.max_steps=2 trainer.limit_val_batches=1 loader.num_workers=0"
ROW = {"size": 3.5, "count": 2, "town": "x", "zip": "007", "ok": True, "day": "2024-03-09"}
GAPS = [None, "", "NA", " ", float("nan")]
CELLS = {
    "size": [3.5, -2, 0.1, 1e9, "4.25", "-0", " 3 ", "1,234.5", "1e2", "007", "none", -999, "-999"],
    "count": [0, 7, "3", "3.0", 2**60, "12 345", 4.0, "1.100"],
    "town": ["x", "y", " y ", "X", "new", "São", "Sa\u0303o", "none", "a b", 3],
    "zip": ["007", 7, "7", 7.0, "010", 10, 99, "7.0", -999],
    "ok": [True, False, "yes", "No", "true", 1, 0],
    "day": [
        *("2024-03-09", "2024-03-09T13:30", "2024-03-09 13:30:15", "2024-03-09T23:00:00Z"),
        *("2024-03-09T01:00:00+05:30", "2024-03-09T24:00", "9 Mar 2024", "2031-01-01", "2024-03"),
    ],
}


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def agree(served, written):
    assert len(served) == len(written)
    for got, wanted in zip(served, written):
        assert {"row", *(name for name in wanted if name.startswith("pr"))} <= got.keys()
        for name in got.keys() - {"path"}:
            if isinstance(got[name], float):
                assert got[name] == pytest.approx(float(wanted[name]), rel=1e-5, abs=1e-4)
            else:
                assert str("" if got[name] is None else got[name]) == wanted[name]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A regression on a table, which is gone, in a folder that has been moved."""
    with chdir(tmp_path_factory.mktemp("training")):
        towns, zips = ["x", "y", "São"], ["007", "010", "345"]
        days = [np.datetime64("2024-03-01T00:00") + 9 * 60 * n for n in range(40)]
        rows = [
            (n, n % 7 + 0.5, n % 4, towns[n % 3], zips[n % 3], n % 2 == 0, days[n], -12.5 * n)
            for n in range(40)
        ]
        samples.write_csv("table.csv", ["id", *ROW, "price"], rows)
        runs.train(f"dataset=table dataset.path=table.csv dataset.label=price {BRIEFLY}")
        os.remove("table.csv")
        return Path(shutil.move("run", tmp_path_factory.mktemp("service")))


@pytest.fixture(scope="module")
def run(trained):
    return datamod.load(trained)


@pytest.mark.slow
def test_each_record_may_spell_its_keys_in_its_own_way(run):
    shouted = {key.upper(): cell for key, cell in ROW.items()}
    assert run.predict([ROW, shouted, ROW]) == run.predict([ROW] * 3)


def drawn(draw, count):
    """Records with ids, gaps, unseen categories, numbers as text, and missing and extra keys."""
    records = []
    for row in range(count):
        record = {n: draw.choice(GAPS if draw.random() < 0.15 else c) for n, c in CELLS.items()}
        if row and draw.random() < 0.3:
            del record[draw.choice(list(record))]
        record |= {"id": 2**62 + row} | ({"note": {"by": "me"}} if draw.random() < 0.2 else {})
        records.append(dict(draw.sample(list(record.items()), len(record))))
    return records


@pytest.mark.slow
def test_records_together_and_alone_get_what_the_command_writes(run, trained):
    os.symlink(trained, "run")
    records = drawn(random.Random(0), 40)
    samples.write_csv("new.csv", ROW, ([record.get(name) for name in ROW] for record in records))
    written = runs.predictions("dataset.path=new.csv")
    agree(run.predict(records), written)
    agree(run.predict("new.csv"), written)
    alone = [run.predict(dict.fromkeys(ROW) | record)[0] for record in records]
    agree([each | {"row": row} for row, each in enumerate(alone)], written)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    ["dataset.missing=[-999,NA,y]", "dataset.decimal=comma", "dataset.date_format='%d/%m/%Y'"],
)
def test_the_short_cut_for_plain_cells_changes_no_value_and_no_refusal(trained, keys, monkeypatch):
    run, draw = datamod.load(trained, keys), random.Random(keys)
    days = [
        dt.date(2024, 3, 9),
        dt.datetime(2024, 3, 9, 1, tzinfo=dt.timezone(dt.timedelta(0, 60))),
    ]
    odd = [*days, "2024-02-30", "2024-03-09T01:61", "0999-01-01", "1_0", "٣", True, 10**400, 1e400]
    cases = [(name, cell) for name, own in CELLS.items() for cell in (*own, *GAPS, *odd)]
    requests = [[ROW | {"size": 1, n: cell}] for n, cell in cases]
    requests += [
        [ROW | {"size": 1.234}, ROW | {"size": "1e3"}],
        *(drawn(draw, 1) for _ in range(15)),
    ]

    def outcome(records):
        try:
            return [part.tolist() for part in run.batch(records)["features"].values()]
        except ConfigError as error:
            return str(error)

    quick = list(map(outcome, requests))
    monkeypatch.setattr(features, "store_plain", lambda *_: None)
    assert [r for r, each in zip(requests, quick) if outcome(r) != each] == []
    assert outcome(requests[len(cases)])[0][0] == outcome([ROW | {"size": 1.234}])[0][0]
    assert sum(isinstance(each, list) for each in quick) > len(quick) / 2


def test_a_record_may_come_in_any_form_and_nothing_is_written(run):
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    (expected,) = run.predict(ROW)
    frame = pandas.DataFrame([ROW], index=[9]).astype({"day": "datetime64[ns]", "town": "category"})
    others = {"size": Decimal("3.5"), "count": np.int8(2), "day": np.datetime64(ROW["day"], "ns")}
    shouted = {f" {name.upper()}": cell for name, cell in ROW.items()} | {7: object()}
    for given in (frame, frame.iloc[0], pyarrow.Table.from_pylist([ROW]), ROW | others, shouted):
        assert run.predict(given) == [expected]
    gaps = {"size": pandas.NA, "day": pandas.NaT, "town": np.nan}
    assert run.predict(ROW | gaps) == run.predict(ROW | dict.fromkeys(gaps))
    assert run.model(run.batch(ROW)["features"]).item() == expected["prediction"] < -50
    assert run.predict(ROW | {"price": "-3"})[0]["label"] == -3
    assert run.predict(ROW | {"price": "ask"}) == [expected]
    assert pickle.loads(pickle.dumps(run)).predict(ROW) == [expected]
    assert (run.config.dataset.label, run.info.label) == ("price", "label")
    assert not (run.predict([]) or run.model.training or os.listdir())


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ({"sise": 1} | {n: ROW[n] for n in list(ROW)[1:]}, "columns size, which the request lacks"),
        ([ROW, ROW | {"size": "big"}], "record 1: 'big' in the column size"),
        ([[3.5, 2]], "Give a dict of size, count"),
        (ROW | {"size": np.ones((2, 2))}, "'<ndarray>' in the column size"),
        ({}, "which the request lacks"),
        ([], "no records"),
    ],
)
def test_a_bad_request_is_refused(run, records, message):
    with pytest.raises(ConfigError, match=message):
        run.batch(records)


def test_one_row_is_described_without_a_split_and_cannot_be_trained_on(trained):
    fitted = trained / "checkpoints" / "last.ckpt"
    new = datamod.DataModule({"name": "table", "path": [ROW], "fitted": fitted})
    assert (new.info.sizes["train"], new.info.categories) == (0, (4, 4))
    assert len(next(iter(new.predict_dataloader()))["features"]["numeric"]) == 1
    with pytest.raises(ConfigError, match=r"split\.val"):
        new.train_dataloader()


def test_fitted_brings_the_transform_but_no_code():
    def saved(transform):
        torch.save(datamod.DataPipeline(old, transform=transform).state_dict(), "state.pt")

    def first(dataset, **keys):
        return next(iter(datamod.DataPipeline(dataset, **keys).loader("predict")))["x"]

    np.savez("images.npz", x=samples.pictures()[0][:, None], y=samples.pictures()[1])
    old = {"name": "arrays", "path": "images.npz"}
    new, recipe = old | {"fitted": "state.pt"}, {"name": "cifar", "size": 12, "mean": 0.1}
    saved(recipe | {"train": lambda sample: sample})
    assert torch.equal(first(new), first(old, transform=recipe))
    for unwanted in ("none", {"eval": []}):
        assert torch.equal(first(new, transform=unwanted), first(old))
    saved({"eval": {"_target_": "datamod.transforms.CenterCrop", "size": 8}})
    with pytest.raises(ConfigError, match="no code is taken from a checkpoint"):
        first(new)


def files(pattern):
    return sorted(Path().glob(pattern))


def pictures():
    return list(samples.pictures()[0])


def mixture():
    samples.table()
    Path("more.csv").write_text(Path("table.csv").read_text().replace(".5", ".25"))
    return "dataset.parts={a:{name:table,path:table.csv},b:{name:table,path:more.csv}}"


# For each dataset: its overrides, and its first rows in the forms that users have them in.
KINDS = {
    "mnist": (samples.mnist, lambda: [pictures(), samples.pictures()[0]]),
    "digits": (str, lambda: [[load_digits()[row][0] for row in range(9)]]),
    "image_folder": (
        lambda: samples.image_folder((28, 36)) + " transform=cifar",
        lambda: [
            *(
                [read(f) for f in files("images/*/*")]
                for read in (str, Path.read_bytes, Image.open)
            ),
            [{"image": {"bytes": f.read_bytes(), "path": None}} for f in files("images/*/*")],
            [{"image": np.asarray(Image.open(f).convert("RGB"))} for f in files("images/*/*")],
        ],
    ),
    "audio_folder": (
        samples.audio_folder,
        lambda: [files("clips/*/*")[:9], [f.read_bytes() for f in files("clips/*/*")[:9]]],
    ),
    "text": (
        samples.text,
        lambda: [rows_of("texts.csv"), [r["text"] for r in rows_of("texts.csv")]],
    ),
    "arrays": (
        samples.arrays,
        lambda: [samples.pictures()[0], [{"x": x.tolist()} for x in pictures()]],
    ),
    "huggingface": (samples.huggingface, lambda: [[*samples.pictures(6)[0].reshape(60, -1) / 255]]),
    "shards": (samples.shards, lambda: [[torch.tensor(each)[None] for each in pictures()]]),
    "series": (samples.series, lambda: [rows_of("load.csv")]),
    "mixture": (mixture, lambda: [rows_of("table.csv")]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_every_dataset_is_served_as_the_command_predicts_it(name, tmp_path):
    write, forms = KINDS[name]
    runs.train(f"dataset={name} {write()} {BRIEFLY}")
    written, forms = runs.predictions("--probabilities" * (name != "series") or "seed=0"), forms()
    os.mkdir("elsewhere")
    for path in {*Path().iterdir()} - {Path("elsewhere"), Path("images"), Path("clips")}:
        path.rename("elsewhere" / path)
    state = torch.get_rng_state()
    run = datamod.load("elsewhere/run")
    for records in forms:
        served = run.predict(records, probabilities=name != "series")
        agree(served, written[: None if name == "series" else len(records)])
    assert torch.equal(state, torch.get_rng_state())
    if name == "arrays":
        with pytest.raises(ConfigError, match=r"x of record 0 is float64 .* trained on uint8"):
            run.predict(pictures()[0] / 255)
    if name == "image_folder":
        agree(run.predict("images", probabilities=True), written)
        upright, exif = Image.open(files("images/*/*")[0]), Image.Exif()
        exif[0x0112] = 6
        upright.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
        assert run.predict(Image.open("turned.png")) == run.predict(upright)
        with pytest.raises(ConfigError, match="uint8 pixels"):
            run.predict(np.zeros((9, 9, 3)))


@pytest.mark.slow
def test_a_mask_is_predicted_for_an_image_and_is_read_if_given():
    overrides = f"dataset=segmentation {samples.segmentation(((24, 32), (20, 20)))} dataset.size=16"
    runs.train(f"{overrides} {BRIEFLY}")
    run, expected = datamod.load("run"), next(iter(runs.build(overrides).predict_dataloader()))
    scenes = [*samples.scenes(((24, 32), (20, 20)))][: len(expected["mask"])]
    batch = run.batch([{"image": image, "mask": mask.astype(int)} for image, mask, _ in scenes])
    torch.testing.assert_close(batch, expected)
    masks = [each["prediction"] for each in run.predict([image for image, *_ in scenes[:8]])]
    assert np.array_equal(masks, run.model(expected["image"][:8]).argmax(1))


class SeveralInputs(lightning.LightningModule):
    """Its layer is made late, as a large model's may be."""

    def setup(self, stage):
        self.head = getattr(self, "head", None) or torch.nn.Linear(3, 2)

    def predict_step(self, batch, index):
        pixels, words = batch["file"].float().mean((1, 2, 3)), batch["note"][:, 1].float()
        return self.head(torch.stack([pixels / 99, words / 99, batch["age"]["numeric"][:, 0]], 1))

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self.predict_step(batch, index), batch["sick"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.slow
def test_several_declared_fields_reach_a_module_of_ones_own():
    samples.image_folder(), tiny_lm.save_tokenizer()
    rows = [(f, "ab"[n % 2], n, "yn"[n % 2]) for n, f in enumerate(files("images/*/*")[::3])]
    samples.write_csv("visits.csv", ["file", "note", "age", "sick"], rows)
    fields = "{file:image,note:{kind:text,tokenizer:tiny},age:features,sick:label}"
    data = f"dataset=table dataset.path=visits.csv dataset.fields={fields}"
    runs.train(f"{data} model._target_={__name__}.SeveralInputs {BRIEFLY}")
    written, records = runs.predictions(), rows_of("visits.csv")
    os.rename("tiny", "moved")
    run = datamod.load("run", "dataset.fields.note.tokenizer=moved")
    agree(run.predict(records), written)
    shutil.rmtree("moved")  # it is loaded only once
    agree(run.predict([each | {"file": Image.open(each["file"])} for each in records]), written)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "keys"),
    [("Sequence", "columns:[a,b]},labels:{kind:label,column:b"), ("Token", "column:a,tags:ner")],
)
def test_pairs_and_tags(task, keys):
    rows = [{"a": "anna cats", "b": mood, "ner": ["PER", "O"]} for mood in ["good", "bad"] * 9]
    samples.write_jsonl("rows.jsonl", rows), tiny_encoders.save_bert()
    runs.train(
        "dataset=table dataset.path=rows.jsonl "
        f"dataset.fields={{input_ids:{{kind:text,tokenizer:tiny,{keys}}}}} "
        f"model._target_=transformers.AutoModelFor{task}Classification.from_pretrained "
        f"+model.pretrained_model_name_or_path=tiny {BRIEFLY}"
    )
    new = [{"a": "anna cats paris", "b": "bad"}, {"a": "in", "b": None}]
    served = datamod.load("run").predict(new)
    if task == "Token":
        served = [each | {"prediction": json.dumps(each["prediction"])} for each in served]
    agree(served, runs.predictions(f"dataset.path={samples.write_jsonl('new.jsonl', new)}"))


@pytest.mark.slow
def test_a_chat_without_its_answer_is_a_prompt_as_transformers_writes_it():
    data = f"dataset=chat {samples.chat()} dataset.max_length=60"
    runs.train(f"{data} model=causal_lm model.pretrained=tiny {BRIEFLY}")
    run, chats = datamod.load("run"), list(samples.conversations())[:8]
    expected = next(iter(runs.build(f"{data} loader.batch_size=8").predict_dataloader()))
    torch.testing.assert_close(run.batch([{"messages": each} for each in chats]), expected)
    tokenizer, asked = tiny_lm.tokenizer(), chats[0][:1]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    run.model.network.generation_config.max_new_tokens = 3
    ids = run.model.network.generate(**prompt)[0, prompt["input_ids"].shape[1] :]
    for given in ({"messages": asked}, {"prompt": asked[0]["content"]}, asked[0]["content"]):
        assert torch.equal(run.batch(given)["input_ids"], prompt["input_ids"])
        assert run.predict(given) == [{"row": 0, "prediction": tokenizer.decode(ids).strip()}]
    with pytest.raises(ConfigError, match=r"record 1 .* no room for an answer"):
        run.batch(["cat", "cat " * 60])


@pytest.mark.slow
def test_each_part_of_a_packed_mixture_takes_its_own_records():
    runs.train(f"{samples.chats_and_text()} model=causal_lm model.pretrained=tiny {BRIEFLY}")
    run, tokenizer = datamod.load("run"), tiny_lm.tokenizer()
    assert run.batch("the cat")["input_ids"].tolist() == [tokenizer("the cat")["input_ids"]]
    asked = [{"role": "user", "content": "the cat"}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    assert run.batch({"messages": asked})["input_ids"].tolist() == [prompt]


@pytest.mark.slow
def test_a_prompt_may_have_an_image_in_memory():
    Image.fromarray(pictures()[0]).save("a.png")
    row = {"image": "a.png", "prompt": "what is", "completion": "a cat"}
    data = f"dataset=chat dataset.path={samples.write_jsonl('chats.jsonl', [row] * 10)}"
    tiny_vlm.save(tiny_vlm.FAMILIES[0], with_model=True)
    runs.train(f"{data} dataset.processor=tiny model=causal_lm model.pretrained=tiny {BRIEFLY}")
    run, asked = datamod.load("run"), {"prompt": "what is", "image": Image.open("a.png")}
    torch.testing.assert_close(run.batch(row | asked), run.batch(row))
    run.model.network.generation_config.max_new_tokens = 2
    assert run.predict(asked) == run.predict(asked | {"image": "a.png"})
