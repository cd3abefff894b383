import json
import pickle
import shutil
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch

from datamod import DataModule, DataPipeline
from datamod.cli.commands import test as scoring
from datamod.errors import ConfigError, StateError
from tests import runs, samples, tiny_lm

pytestmark = pytest.mark.slow

GOLDEN = json.loads((Path(__file__).parents[2] / "golden.json").read_text())["mixture, version 1"]
TABLES = "dataset=mixture dataset.parts={a:{name:table,path:a.csv},b:{name:table,path:b.csv}}"


def ids(name, token, lengths):
    samples.write_jsonl(f"{name}.jsonl", ({"input_ids": [token] * int(n)} for n in lengths))
    return {"name": "text", "path": f"{name}.jsonl"}


def corpora(**shared):
    """With packs of 32 tokens, those of web are full, and those of code half padding."""
    parts = {"web": ids("web", 5, np.arange(900) % 8 + 1), "code": ids("code", 9, [17] * 60)}
    return {"parts": parts, **shared}


def tables():
    """The class is told by the size. Only b has the class "ant"."""
    for name, classes, rows in (("a", ["bee", "cat"], 40), ("b", ["ant", "cat"], 20)):
        labels = classes * (rows // 2)
        cells = [("abc".index(label[0]) + n / 100, label) for n, label in enumerate(labels)]
        samples.write_csv(f"{name}.csv", ["size", "label"], cells)


def test_shares_count_real_tokens_on_each_rank():
    sampler = {"shares": {"web": 0.7, "code": 0.3}, "num_samples": 2200}
    pipeline = DataPipeline(corpora(pack=32), sampler=sampler, batch_size=100)
    for rank in range(2):
        rows = torch.cat(
            [b["input_ids"] for b in pipeline.loader("train", rank=rank, world_size=2)]
        )
        web, code = ((rows == token).sum(1).unfold(0, 1000, 1).sum(1) for token in (5, 9))
        assert (web / (web + code) - 0.7).abs().max() < 0.01
        assert ((rows == 9).any(1) != (rows == 5).any(1)).all()
    assert pipeline.info.vocab_size >= 10


def test_shares_can_count_rows_instead():
    sampler = {"shares": [1, 1], "unit": "rows", "num_samples": 400}
    report = DataModule(corpora(pack=32), sampler=sampler).inspect().to_dict()
    web, code = report["mixture"]["parts"]
    assert web["draw_share"] == pytest.approx(0.5, abs=0.01)
    assert code["token_share"] == pytest.approx(17 / 49, abs=0.01)


def test_each_part_is_packed_as_it_would_be_alone_and_validated_apart():
    dataset = corpora(pack=32)
    mixed = pickle.loads(pickle.dumps(DataModule(dataset, batch_size=500)))
    for name, loader in mixed.val_dataloader().items():
        alone = DataModule(dataset["parts"][name] | {"pack": 32}, batch_size=500)
        assert torch.equal(
            *(next(iter(each))["labels"] for each in (loader, alone.val_dataloader()))
        )
    assert mixed.indices("val/code").tolist() == (900 + alone.indices("val")).tolist()
    assert pickle.loads(pickle.dumps(mixed)).info == mixed.info


def test_inspect_says_how_often_each_part_is_repeated():
    schedule = [{"after": 10_000, "shares": [1, 0]}]
    data = DataModule(
        corpora(pack=32), sampler={"shares": [1, 9], "schedule": schedule, "num_samples": 300}
    )
    report = data.inspect()
    drawn = sum(int((batch["input_ids"] == 9).any(1).sum()) for batch in data.train_dataloader())
    mixture = report.to_dict()["mixture"]
    assert mixture["parts"][1]["passes"] == drawn / 48
    assert [phase["parts"][0]["token_share"] for phase in mixture["schedule"]] == pytest.approx(
        [0.1, 1]
    )
    assert "part_repeats" in [remark.code for remark in report.remarks]
    assert "read_error" not in [finding.code for finding in report.findings]
    assert all("times read in an epoch" in text for text in (repr(report), report.to_html()))


def test_windows_of_documents_mix_with_those_of_a_token_file():
    np.save("flat.npy", np.full(400, 20, np.uint16))
    dataset = corpora(window=8)
    dataset["parts"]["flat"] = {"name": "text", "path": "flat.npy"}
    data = DataModule(dataset, sampler={"shares": [2, 1, 1]})
    firsts = torch.cat([batch["tokens"][:, 0] for batch in data.train_dataloader()])
    assert [(firsts == n).float().mean() for n in (5, 9, 20)] == pytest.approx(
        [0.5, 0.25, 0.25], abs=0.01
    )
    assert (data.info.kind, data.info.vocab_size) == ("windows", 21)


def test_parts_of_other_widths_or_kinds_are_refused():
    dataset = corpora(pack=32)
    dataset["parts"]["code"]["pack"] = 64
    with pytest.raises(
        ConfigError, match=r"web has the fields input_ids \[32\].* code has .*\[64\]"
    ):
        DataPipeline(dataset).loader("train")
    tables()
    dataset["parts"]["code"] = {"name": "table", "path": "a.csv"}
    with pytest.raises(ConfigError, match=r"code has the input features \(table\)"):
        DataPipeline(dataset).loader("train")


def test_tables_share_their_class_numbers_and_their_scaling():
    tables()
    data = runs.build(TABLES)
    assert data.info.classes == ["ant", "bee", "cat"]
    (batch,) = runs.build(f"{TABLES} loader.batch_size=60").predict_dataloader()
    assert batch["label"].tolist() == [1, 2] * 20 + [0, 2] * 10
    sizes = batch["features"]["numeric"][:, 0]
    assert torch.equal(sizes[1:20:2], sizes[41::2])  # equal cats
    assert abs(sizes[data.indices("train")].mean()) < 1e-5


def test_image_folders_share_their_class_numbers():
    samples.image_folder()
    shutil.copytree("images", "more", ignore=shutil.ignore_patterns("a"))
    parts = {name: {"name": "image_folder", "path": name} for name in ("more", "images")}
    data = DataModule({"parts": parts}, batch_size=100)
    (batch,) = data.predict_dataloader()
    brightest = batch["image"].float().mean((1, 3))[:, 4::9].argmax(1)
    assert data.info.classes == ["a", "b", "c"] and torch.equal(brightest, batch["label"])
    assert {f.code for f in data.inspect().findings} == {"identical_samples"}


def test_a_part_of_shards_keeps_to_its_blocks():
    samples.shards()
    shutil.copytree("shards", "more")
    blocks = {"name": "blocks", "lanes": 1, "window": 1}
    far = {"name": "shards", "path": "shards", "sampler": blocks, "split": {"name": "hash"}}
    data = DataModule({"parts": {"far": far, "near": {"name": "shards", "path": "more"}}})
    loader = data.train_dataloader()
    rows = data.indices("train")[list(loader.sampler)]
    bounds = data.pipeline.factory().data.members["far"].dataset.placement.blocks.bounds
    visits = [block for block, _ in groupby(np.searchsorted(bounds, rows[rows < 60], "right"))]
    assert len(visits) == len(set(visits)) < np.sum(rows < 60)
    assert sum(len(batch["image"]) for batch in loader) == len(set(rows)) == len(rows)


def test_each_series_is_split_by_its_own_time():
    keys = samples.series()
    alone = runs.build(f"dataset=series {keys}").indices("val")
    mixed = runs.build(f"dataset=mixture dataset.parts={{a:series,b:series}} {keys}")
    assert mixed.indices("val/a").tolist() == alone.tolist()


def test_a_changed_part_is_named_at_a_resume():
    tables()
    data = runs.build(TABLES)
    next(iter(data.train_dataloader()))
    Path("b.csv").write_text(Path("b.csv").read_text().replace("0.02", "0.03"))
    with pytest.raises(StateError, match=r"In dataset.parts.b: .* other data"):
        runs.build(TABLES).pipeline.resume(data.state_dict())


def test_a_version_1_record_of_the_parts_still_resumes():
    tables()
    (data := runs.build(f"{TABLES} loader.batch_size=8")).load_state_dict(GOLDEN["tables"])
    assert [b["label"].tolist() for b in data.train_dataloader()] == GOLDEN["rest of tables"]


def test_a_run_on_tables_resumes_with_other_shares_and_predicts_a_new_file():
    tables()
    runs.train(f"{TABLES} sampler.shares={{a:3,b:1}} trainer.max_epochs=2 lr=0.03")
    again = "ckpt_path=run/checkpoints/last.ckpt trainer.max_epochs=12 lr=0.03"
    metrics = runs.train(f"{TABLES} sampler.shares={{a:1,b:1}} {again}")
    assert metrics["val/a/acc"] == metrics["val/b/acc"] == metrics["val/acc"] == 1
    assert [row["part"] for row in runs.predictions()] == ["a"] * 40 + ["b"] * 20
    samples.write_csv("new.csv", ["size"], [(2.1,), (0.1,)])
    assert [row["prediction"] for row in runs.predictions("dataset.path=new.csv")] == ["cat", "ant"]


def test_a_language_model_trains_on_chats_and_plain_text():
    data = f"{samples.chats_and_text()} sampler.shares={{web:1,chats:1}}"
    metrics = runs.train(
        f"{data} model=causal_lm model.pretrained=tiny trainer.max_epochs=2 lr=.01"
    )
    low, high = sorted(metrics[f"val/{name}/loss"] for name in ("web", "chats"))
    assert low < metrics["val/loss"] < high < np.log(len(tiny_lm.tokenizer()))
    report = runs.build(data).inspect()
    assert "read_error" not in [each.code for each in report.findings]
    assert report.to_dict()["tokens"]["packing"]["train"]["samples"] > 64
    scoring.main(["run", "--out", "scores.json"])
    assert json.loads(Path("scores.json").read_text())["val/loss"] == pytest.approx(
        metrics["val/loss"]
    )
    unpacked = list(runs.build(data).pipeline.loader("predict"))
    assert {name for batch in unpacked for name in batch} == {"input_ids"}


def test_parts_need_one_vocabulary_but_not_one_folder():
    shared = samples.chat().split()[1]
    Path("web.txt").write_text("the cat is good\n" * 20)
    shutil.copytree("tiny", "copy")
    (other := tiny_lm.tokenizer()).add_tokens(["zebra"])
    other.save_pretrained("other")

    def mixed(tokenizer):
        web = f"web:{{name:text,path:web.txt,tokenizer:{tokenizer}}}"
        parts = f"dataset.parts={{{web},chats:{{name:chat,path:chats.jsonl}}}}"
        return runs.build(f"dataset=mixture {parts} {shared} dataset.pack=64")

    assert mixed("copy").sets("val") == ["web", "chats"]
    with pytest.raises(ConfigError, match=r"web has the tokenizer .*other, and chats has"):
        mixed("other").setup()
