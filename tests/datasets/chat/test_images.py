"""Conversations with images. The oracles are the model's own processor, and the model itself."""

import base64
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import datamod
from datamod.datasets.fields.chat.images.processor import Processor
from datamod.errors import ConfigError
from datamod.integrations.packed_models import require_samples_apart
from datamod.training.causal_lm import CausalLM
from datamod.training.tasks.own_loss import OwnLoss
from tests import samples, tiny_vlm
from tests.datasets.chat.support import answer, marked, user
from tests.fitting import trainer
from tests.runs import train
from tests.support import assert_same

transformers = pytest.importorskip("transformers")

IMAGE = {"type": "image"}
SIZES = {"a.png": (20, 45), "b.png": (40, 17), "c.jpg": (14, 38)}  # c.jpg is stored on its side
NAMES = [["a.png"], [], ["b.png", "c.jpg"], ["c.jpg"], [], ["b.png"]]  # of each row


@pytest.fixture(autouse=True)
def pictures(in_scratch_folder):
    rng, turned = np.random.default_rng(0), Image.Exif()
    turned[274] = 6
    for name, size in SIZES.items():
        picture = Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8))
        picture.save(name, **{"exif": turned} if name == "c.jpg" else {})


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return tiny_vlm.save("LlavaNext", tmp_path_factory.mktemp("llava"))


def text(words):
    return {"type": "text", "text": words}


def chat(parts, row):
    return [user([*parts, text(f"what is {row}")]), answer([text("a cat" + " and" * row)])]


def with_paths():
    return [chat([IMAGE | {"path": n} for n in names], row) for row, names in enumerate(NAMES)]


def in_column(cell=list, part=IMAGE):
    return [
        {"messages": chat([part] * len(names), row), "images": cell(names)}
        for row, names in enumerate(NAMES)
    ]


def with_marks(mark="<image>\n"):
    return [
        row | {"messages": [user(mark * len(row["images"]) + f"what is {n}"), row["messages"][1]]}
        for n, row in enumerate(in_column())
    ]


def contents(names):
    return [{"bytes": Path(name).read_bytes(), "path": name} for name in names]


def pipeline(rows, processor, run=None, **keys):
    path = samples.write_jsonl("chats.jsonl", rows)
    return opened({"name": "chat", "path": path, "processor": processor, **keys}, **run or {})


def opened(dataset, **run):
    return datamod.DataPipeline(
        dataset, **{"split": {"val": 0}, "sampler": "sequential", "batch_size": 8} | run
    )


def declared(name, path, processor, pack=None, **keys):
    fields = {"chat": {"kind": "chat", "processor": processor, **keys}}
    return opened({"name": name, "path": path, "fields": fields, "pack": pack})


def by_processor(processor, conversations):
    return dict(
        processor.apply_chat_template(
            conversations,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        )
    )


def assert_as_processor(data, folder):
    (batch,) = data.loader("train")
    del batch["labels"]
    processor = transformers.AutoProcessor.from_pretrained(folder)
    torch.testing.assert_close(batch, by_processor(processor, with_paths()), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny_vlm.FAMILIES)
def test_batches_are_the_processors_and_packs_give_each_rows_own_logits(family):
    folder, network = tiny_vlm.save(family), tiny_vlm.model(family)
    assert_as_processor(pipeline(in_column(), folder), folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    alone = [by_processor(processor, [each]) for each in with_paths()]
    longest = max(each["input_ids"].shape[1] for each in alone)
    data = pipeline(in_column(), folder, pack=2 * longest)
    if family == "Gemma3":
        with pytest.raises(ConfigError, match="wrong tokens attend to each other"):
            data.factory()
        return
    (batch,), packs = data.loader("train"), data.factory().data.regrouped.dataset
    assert 1 < len(packs) < len(NAMES)
    require_samples_apart(network, torch.device("cpu"), family, batch["position_ids"])
    with torch.no_grad():
        for pack, logits in enumerate(network(**batch).logits):
            expected = torch.cat([network(**alone[n]).logits[0] for n in packs.members(pack)])
            torch.testing.assert_close(logits[: len(expected)], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["LlavaNext", "Idefics3", "Qwen2VL"])
def test_the_size_tells_what_the_processor_writes(family):
    processor = Processor(tiny_vlm.save(family), None)
    for height, width in np.random.default_rng(0).integers(4, 120, (60, 2)).tolist():
        made = processor.loaded(text=[processor.mark], images=[[Image.new("RGB", (width, height))]])
        expected = processor.loaded.tokenizer(processor.text_for((height, width)))["input_ids"]
        assert made["input_ids"] == [expected]


def data_url(name):
    return "data:image/png;base64," + base64.b64encode(Path(name).read_bytes()).decode()


LAYOUTS = {
    "marks": with_marks,
    "no marks": lambda: with_marks(""),
    "paths in parts": lambda: [{"messages": each} for each in with_paths()],
    "data URLs": lambda: [
        {
            "messages": chat(
                [{"type": "image_url", "image_url": {"url": data_url(n)}} for n in own], i
            )
        }
        for i, own in enumerate(NAMES)
    ],
    "one or several": lambda: [
        {"messages": row["messages"], "image": own[0] if len(own := row["images"]) == 1 else own}
        for row in with_marks()
    ],
    "numbered parts": lambda: [
        {
            "messages": chat([IMAGE | {"index": n} for n in range(len(own))][::-1], i),
            "images": own[::-1],
        }
        for i, own in enumerate(NAMES)
    ],
    "prompts": lambda: [{"prompt": each[:1], "completion": each} for each in with_paths()],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_batch(layout, llava):
    assert_as_processor(pipeline(LAYOUTS[layout](), llava), llava)


def stored(form):
    """The dataset's name and path."""
    if form == "jsonl":
        return "shards", samples.write_jsonl("part.jsonl", in_column())
    if form == "tar":
        members = {}
        for row, names in enumerate(NAMES):
            own = {f"{row}.{name}": Path(name).read_bytes() for name in names[::-1]}
            record = {"messages": with_marks()[row]["messages"], "images": list(own)[::-1]}
            members |= own | {f"{row}.json": json.dumps(record).encode()}
        samples.write_tar("part.tar", members.items())
        return "shards", "part.tar"
    if form == "huggingface":
        datasets = pytest.importorskip("datasets")
        rows = datasets.Dataset.from_list(in_column(contents))
        rows.cast_column("images", datasets.List(datasets.Image())).save_to_disk("saved")
        return form, "saved"
    pq.write_table(pa.Table.from_pylist(in_column(contents)), "part.parquet")
    return form, "part.parquet"


@pytest.mark.slow
@pytest.mark.parametrize("form", ["table", "shards", "jsonl", "tar", "huggingface"])
def test_all_rows_give_the_same_batches_and_packs(form, llava):
    name, path = stored(form)
    assert_as_processor(data := declared(name, path, llava), llava)
    assert data.loader("train").route().undeclared is None  # so num_workers=auto may start some
    name = "chat" if name == "table" else name
    expected = list(pipeline(in_column(), llava, pack=90).loader("train"))
    assert_same(list(declared(name, path, llava, pack=90).loader("train")), expected)


@pytest.mark.slow
def test_a_later_tar_may_have_other_members(llava):
    for row, names in enumerate(NAMES):
        members = [
            (f"{row}.{n}{name[1:]}", Path(name).read_bytes()) for n, name in enumerate(names)
        ]
        record = json.dumps({"messages": with_marks()[row]["messages"]}).encode()
        samples.write_tar(f"{row}.tar", [*members, (f"{row}.json", record)])
    assert_as_processor(declared("shards", "*.tar", llava), llava)


def test_the_loss_is_on_the_answers_and_never_on_an_image(llava):
    rows = [{"messages": [user("<image>a"), answer("b<image>c")], "images": ["a.png", "b.png"]}]
    shown = marked(pipeline(rows, llava).factory().data).replace("<image>", "")
    assert shown == "<s><|start|>user\na<|end|>\n<|start|>assistant\n«b»«c<|end|>»\n"
    sample = pipeline(rows, llava, train_on="all").factory().data.dataset[0]
    is_image = sample["input_ids"] == Processor(llava, None).token_id
    assert np.array_equal(sample["labels"][1:] == -100, is_image[1:])


@pytest.mark.parametrize("key", ["max_length", "pack"])
def test_no_image_is_cut(key, llava):
    turns = [user("<image>a"), answer("b"), user("<image>c"), answer("d")]
    rows = [{"messages": turns, "images": ["a.png", "b.png"]}]
    (whole,) = pipeline(rows, llava).loader("train")
    places = np.flatnonzero(whole["input_ids"][0] == Processor(llava, None).token_id)
    (batch,) = pipeline(rows, llava, **{key: int(places[-2])}).loader("train")
    (first,) = pipeline([{"messages": turns[:2], "image": "a.png"}], llava).loader("train")
    assert torch.equal(batch["pixel_values"], first["pixel_values"])
    kept = first["input_ids"][0, :-1].tolist()  # up to the answer's end token
    assert [n for n in batch["input_ids"][0].tolist() if n] == kept


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["a.png", "b.png"]}, "places for 1 images"),
        ({"images": []}, "places for 1 images"),
        ({"images": ["gone.png"]}, "Cannot read the image .*gone.png"),
        ({"images": ["https://example.com/a.png"]}, "Download the images"),
        ({"messages": chat([IMAGE | {"path": "b.png"}], 0)}, "all in the parts"),
        ({"messages": chat([IMAGE, text("<image>")], 0)}, "writes <image> 2 times"),
    ],
)
def test_a_bad_row_is_named_or_skipped(row, message, llava):
    rows = [good := with_marks()[0], good | row]
    with pytest.raises(ConfigError, match=f"(?s)row 2: .*{message}"):
        pipeline(rows, llava).factory()
    skipping = pipeline(rows, llava, {"on_error": "skip"})
    assert list(skipping.factory().data.rows["train"]) == [0]


@pytest.mark.parametrize(
    ("keys", "run", "message"),
    [
        ({"tokenizer": "tiny"}, {}, "has a tokenizer of its own"),
        ({"processor_args": {"do_resize": False}}, {}, "cannot be known for certain"),
        ({"processor_args": {"max_pixel": 9}}, {}, "has max_pixel"),
        ({"pack": 90, "overlong": "split"}, {}, "part the answers from their images"),
        ({}, {"collate": {"name": "pad", "max_length": 9}}, "needs whole rows"),
    ],
)
def test_settings_that_would_lose_the_count_are_refused(keys, run, message, llava):
    with pytest.raises(ConfigError, match=message):
        pipeline(in_column(), llava, run, **keys).loader("train")


def test_other_settings_of_the_processor_are_counted_anew():
    rows, folder = in_column(), tiny_vlm.save("Idefics3")
    (tiled,) = pipeline(rows, folder).loader("train")
    keys = {"processor": folder, "processor_args": {"do_image_splitting": False}}
    (whole,) = opened({"name": "chat", "path": "chats.jsonl", **keys}).loader("train")
    assert (tiled["pixel_values"].shape[1], whole["pixel_values"].shape[1]) == (6, 2)


def test_a_processor_of_another_kind_is_refused():
    parts = tiny_vlm.processor("Llava")
    transformers.CLIPProcessor(parts.image_processor, parts.tokenizer).save_pretrained("clip")
    with pytest.raises(ConfigError, match="for certain from its size: it is a CLIPProcessor"):
        pipeline(in_column(), "clip").factory()


def test_images_under_another_name_are_not_passed_over(llava):
    rows = [{"messages": [user("what is 0"), answer("a cat")], "photo": "a.png"}]
    with pytest.raises(ConfigError, match="no row has an image"):
        pipeline(rows, llava).factory()
    (batch,) = pipeline(rows, llava, images="photo").loader("train")
    assert batch["image_sizes"].tolist() == [[20, 45]]


def test_a_tars_images_are_not_passed_over(llava):
    fields = {"chat": {"kind": "chat", "tokenizer": llava}}
    with pytest.raises(ConfigError, match=r"only text can be read without dataset\..*processor"):
        opened({"name": "shards", "path": stored("tar")[1], "fields": fields}).factory()


def test_counts_are_checked_when_the_images_are_processed(llava):
    data = pipeline(in_column(), llava)
    loader, sample = data.loader("train"), data.factory().data.dataset[0]
    with pytest.raises(ConfigError, match=r"images of \[9x9\], but the row has"):
        loader.collate_fn([sample | {"images": [np.zeros((3, 9, 9), np.uint8)]}])
    Image.new("RGB", (9, 9)).save("a.png")
    with pytest.raises(ConfigError, match=r"a\.png is 9x9, but its tokens were counted for 45x20"):
        list(loader)


def test_shards_notice_an_image_that_was_replaced_after_packing(llava):
    data = declared(*stored("jsonl"), llava, pack=90)
    loader = data.loader("train")
    for block in Path(".cache").glob("**/*.block"):
        block.unlink()
    Image.new("RGB", (32, 32)).save("a.png")
    with pytest.raises(ConfigError, match="counted"):
        list(loader)


def test_inspect_shows_the_image_in_its_conversation(llava):
    data = pipeline(in_column(), llava).factory().data
    (pieces,) = data.reader.opened["chat"].show(2, data.dataset[2], {}).values()
    shown = [getattr(each.content, "shape", each.content) for each in pieces]
    assert shown[:3] == ["<s><|start|>user\n", (40, 17, 3), (38, 14, 3)]
    assert [each.content for each in pieces if each.is_trained] == ["a cat and and<|end|>"]


@pytest.mark.slow
def test_workers_resume_a_mixture_of_packs(llava):
    texts = [{"messages": [user("a"), answer("b" * n)]} for n in range(1, 9)]
    parts = {
        "seen": {"name": "chat", "path": samples.write_jsonl("seen.jsonl", in_column() * 2)},
        "read": {
            "name": "chat",
            "path": samples.write_jsonl("read.jsonl", texts),
            "images": "none",
        },
    }
    dataset = {"name": "mixture", "parts": parts, "processor": llava, "pack": 70}

    def loader(workers):
        made = datamod.DataPipeline(dataset, split={"val": 0}, batch_size=2, num_workers=workers)
        return made.loader("train")

    whole, stopped, resumed = list(loader(0)), loader(0), loader(2)
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    assert len(whole) == len(resumed) > 2
    assert_same(list(resumed), whole[1:])


@pytest.mark.slow
@pytest.mark.parametrize(("family", "pack"), [("Idefics3", None), ("Llava", 200), ("Qwen2VL", 200)])
def test_each_trainer_takes_the_loss_of_each_row_alone(family, pack):
    from datamod.integrations.transformers import TrainerMixin

    folder, network = tiny_vlm.save(family), tiny_vlm.model(family)
    rows = list(pipeline(in_column(), folder, {"batch_size": 1}).loader("train"))
    losses = [network(**row).loss.item() for row in rows]
    tokens = [int((row["labels"] != -100).sum()) for row in rows]
    expected = pytest.approx(np.average(losses, weights=tokens), rel=1e-4)
    dataset = {"name": "chat", "path": "chats.jsonl", "processor": folder, "pack": pack}
    module = datamod.DataModule(dataset, split={"val": 0}, batch_size=8)
    for task in (CausalLM, OwnLoss):
        (fitting := trainer(max_epochs=1)).fit(task(network, module.info, lr=0), module)
        assert fitting.callback_metrics["train/loss"].item() == expected
    kind = type("DataTrainer", (TrainerMixin, transformers.Trainer), {})
    arguments = transformers.TrainingArguments("out", max_steps=1, use_cpu=True, report_to=[])
    assert kind(network, arguments, pipeline=opened(dataset)).train().training_loss == expected


@pytest.mark.slow
def test_a_run_leaves_the_model_with_its_processor():
    tiny_vlm.save("Llava", with_model=True)
    samples.write_jsonl("chats.jsonl", in_column() * 2)
    data = "dataset=chat dataset.path=chats.jsonl dataset.processor=tiny dataset.pack=64"
    train(f"{data} model=causal_lm model.pretrained=tiny trainer.max_epochs=1")
    (folder,) = Path().glob("**/model")
    batch = by_processor(transformers.AutoProcessor.from_pretrained(folder), with_paths())
    trained = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    assert not torch.equal(trained(**batch).logits, tiny_vlm.model("Llava")(**batch).logits)
