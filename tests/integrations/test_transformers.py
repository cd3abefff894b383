"""transformers' Trainer with the mixin, and the two Hugging Face examples."""

import base64
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import datamod
from datamod.errors import ConfigError, StateError
from datamod.integrations.transformers import STATE_FILE, TrainerMixin
from tests import samples, tiny_lm
from tests.ranks import on_ranks
from tests.support import ROOT, Apply, Stream

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow


class Noting(TrainerMixin, transformers.Trainer):
    def training_step(self, model, inputs, *more, **keys):
        self.batches = [*getattr(self, "batches", []), inputs["input_ids"].tolist()]
        return super().training_step(model, inputs, *more, **keys)


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def row(number):
    ids = torch.tensor([number + 4, 5, 6])
    return {"input_ids": ids, "labels": ids, "unused": 0}


def noisy_row(number):
    ids = torch.cat([torch.tensor([number + 4]), torch.randint(4, 200, (3,))])
    return {"input_ids": ids, "labels": ids}


def trainer_of(data, kind=Noting, output="run", **arguments):
    defaults = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "save_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    args = transformers.TrainingArguments(output, **defaults | arguments)
    return kind(tiny_lm.model(attention_dropout=0.1, num_hidden_layers=1), args, **data)


def pipeline_of(*overrides):
    return {"pipeline": datamod.DataPipeline.from_config(datamod.compose(list(overrides)))}


def chats(*more):
    files = "dataset.path=chats.jsonl", "dataset.tokenizer=tiny"
    return pipeline_of("dataset=chat", *files, "split.val=7", "split.test=35", *more)


def mixture(shares="{web:3,chats:1}"):
    return pipeline_of(
        *samples.MIXTURE.split(), f"sampler.shares={shares}", "sampler.num_samples=12"
    )


SOURCES = {
    "mixture": (mixture, {"eval_strategy": "epoch"}),
    "dataset": (lambda: {"train_dataset": Apply(13, noisy_row)}, {}),
    "stream": (lambda: {"train_dataset": Stream(13, noisy_row)}, {"max_steps": 9}),
    "packs": (lambda: chats("dataset.pack=96"), {"eval_strategy": "epoch"}),
}


def check_resumes(source, steps):
    make_data, arguments = SOURCES[source]
    unbroken = trainer_of(make_data(), **arguments)
    unbroken.train()
    unbroken.accelerator.wait_for_everyone()
    for step in steps:
        resumed = trainer_of(make_data(), save_strategy="no", **arguments)
        resumed.train(f"run/checkpoint-{step}")
        assert resumed.batches == unbroken.batches[-len(resumed.batches) :], (source, step)
        for ours, theirs in zip(resumed.model.parameters(), unbroken.model.parameters()):
            assert torch.equal(ours, theirs), (source, step)
    unbroken.accelerator.wait_for_everyone()
    return unbroken.batches


def stored_run(**arguments):
    return trainer_of({"train_dataset": Apply(13, row)}, num_train_epochs=2, **arguments)


def test_a_version_1_state_file_still_resumes():
    saved = json.loads((ROOT / "tests/golden.json").read_text())["Trainer's state, version 1"]
    stored_run(save_steps=5).train()
    Path("run/checkpoint-5", STATE_FILE).write_bytes(base64.b64decode(saved["file"]))
    (resumed := stored_run(save_strategy="no")).train("run/checkpoint-5")
    assert resumed.batches == saved["rest"]


def test_an_outdated_state_starts_its_epoch_anew_and_resumes_from_there():
    def run(rows, output, checkpoint=None, is_outdated=False):
        pipeline = datamod.DataPipeline(Apply(rows, noisy_row), split={"val": 0})
        if is_outdated:
            pipeline._cursor.outdated = torch.load(Path(checkpoint, STATE_FILE))["train"]
        (trainer := trainer_of({"pipeline": pipeline}, output=output)).train(checkpoint)
        return trainer.batches

    run(12, "old")
    unbroken, restarted = run(16, "new"), run(16, "restarted", "old/checkpoint-4", True)
    assert restarted == unbroken[8:]
    assert run(16, "again", "restarted/checkpoint-5") == restarted[2:]


def check_evaluation():
    """Stock Trainer is the oracle."""
    data = {"eval_dataset": {"a": Apply(13, row)}}
    ours, theirs = (trainer_of(data, kind) for kind in (Noting, transformers.Trainer))
    assert isinstance(ours.get_eval_dataloader("a"), datamod.DataLoader)
    assert ours.evaluate()["eval_a_loss"] == theirs.evaluate()["eval_a_loss"]
    predicted = ours.predict(Apply(13, row))
    assert predicted.label_ids[:, 0].tolist() == list(range(4, 17))
    assert np.array_equal(predicted.predictions, theirs.predict(Apply(13, row)).predictions)

    data = chats("batch_sampler=token_budget", "batch_sampler.max_tokens=200")
    labels, view = trainer_of(data).predict("val").label_ids, data["pipeline"].factory().view("val")
    expected = [[n for n in view[at]["labels"].tolist() if n != -100] for at in range(7)]
    assert [each[each != -100].tolist() for each in labels] == expected


def check_other_shares():
    """Each part's packs must come in the order that they have when it is drawn alone."""

    def packs(trainer, *resumed):
        trainer.train(*resumed)
        trainer.accelerator.wait_for_everyone()
        by_rank = accelerate.utils.gather_object([trainer.batches])
        return [ids for step in zip(*by_rank) for batch in step for ids in batch]

    def alone(shares):
        loader = mixture(shares)["pipeline"].loader("train", rank=0, world_size=1)
        return [ids for _ in range(6) for batch in loader for ids in batch["input_ids"].tolist()]

    before = packs(trainer_of(mixture(), output="shares", max_steps=1))
    later = trainer_of(mixture("{web:1,chats:3}"), save_strategy="no", num_train_epochs=4)
    after = packs(later, "shares/checkpoint-1")
    web, chats = alone("{web:1,chats:0}"), alone("{web:0,chats:1}")
    for order in (web, chats):
        drawn = [ids for ids in before + after if ids in order]
        assert drawn == order[: len(drawn)]
    assert len(before + after) == 48
    assert sum(ids in chats for ids in after) / len(after) == pytest.approx(0.75, abs=0.1)
    assert {"eval_web_loss", "eval_chats_loss"} <= later.evaluate().keys()


def test_a_mixture_resumes_with_other_shares():
    samples.chats_and_text()
    check_other_shares()


@pytest.mark.parametrize("method", ["train", "evaluate"])
def test_a_model_that_joins_a_packs_samples_is_refused(method):
    samples.chat()
    config = transformers.BloomConfig(vocab_size=400, hidden_size=8, n_layer=1, n_head=1)
    args = transformers.TrainingArguments("run", use_cpu=True, disable_tqdm=True)
    trainer = Noting(transformers.BloomForCausalLM(config), args, **chats("dataset.pack=64"))
    with pytest.raises(ConfigError, match="BloomForCausalLM lets the samples of a pack attend"):
        getattr(trainer, method)()


@pytest.mark.parametrize("source", SOURCES)
def test_a_resume_ends_with_the_same_weights(source):
    samples.chats_and_text()
    check_resumes(source, steps=(5,))


def test_evaluation_and_prediction_give_each_row_once():
    samples.chat()
    check_evaluation()


def on_each_of_two_ranks():
    check_evaluation()
    first_epoch = check_resumes("dataset", steps=(3,))[:4]
    check_resumes("stream", steps=(3,))
    check_resumes("packs", steps=(2,))
    check_resumes("mixture", steps=(3,))
    check_other_shares()
    data = {"train_dataset": Apply(16, row)}
    rebalanced = trainer_of(data, train_sampling_strategy="batch_rebalance", save_strategy="no")
    epochs = (
        first_epoch,
        (batch["input_ids"].tolist() for batch in rebalanced.get_train_dataloader()),
    )
    return [[ids[0] - 4 for batch in epoch for ids in batch] for epoch in epochs]


def test_two_ranks():
    samples.chats_and_text()
    (first, warned), (second, _) = on_ranks(2, on_each_of_two_ranks, seconds=240)
    assert set(first[0] + second[0]) == set(range(13)) and not warned
    assert sorted(first[1] + second[1]) == list(range(16))


def test_a_resume_that_would_repeat_or_lose_rows_is_refused():
    data = {"train_dataset": Apply(16, noisy_row)}
    (unbroken := trainer_of(data, max_steps=3)).train()
    recut = trainer_of(
        data, per_device_train_batch_size=4, gradient_accumulation_steps=1, max_steps=3
    )
    recut.train("run/checkpoint-2")
    assert [ids[0] for ids in recut.batches[0]] == [
        ids[0] for batch in unbroken.batches[4:] for ids in batch
    ]
    with pytest.raises(StateError, match="Trainer would go on"):
        trainer_of(data, per_device_train_batch_size=4).train("run/checkpoint-1")
    with pytest.raises(StateError, match="dataset length"):
        trainer_of({"train_dataset": Apply(17, row)}).train(True)
    trainer_of({"train_dataset": Apply(17, row)}, ignore_data_skip=True, max_steps=4).train(True)
    Path("run/checkpoint-2", STATE_FILE).unlink()
    with pytest.raises(StateError, match="trained in another order"):
        trainer_of(data, max_steps=3).train("run/checkpoint-2")


def test_the_batch_size_is_whichever_was_set():
    samples.chat()

    def rows(data, **arguments):
        return len(next(iter(trainer_of(data, **arguments).get_train_dataloader()))["input_ids"])

    data = chats()
    assert (rows(data), rows(data, per_device_train_batch_size=5)) == (2, 5)
    assert rows(chats("loader.batch_size=3"), per_device_train_batch_size=8) == 3
    with pytest.raises(ConfigError, match="is 3, but per_device_train_batch_size=2"):
        rows(chats("loader.batch_size=3"))
    with pytest.raises(ConfigError, match="Remove data_collator and train_dataset"):
        rows(data | {"train_dataset": Apply(3, row)})


def test_windows_of_text_are_not_shifted_twice():
    np.save("train.npy", np.arange(4, 200, dtype=np.uint16))
    data = pipeline_of(
        "dataset=text", "dataset.path=train.npy", "dataset.window=8", "split.val=0.2"
    )
    trainer = trainer_of(data)
    loss = trainer.evaluate()["eval_loss"]
    ids = torch.cat([batch["input_ids"] for batch in trainer.get_eval_dataloader()])
    logits = trainer.model(ids).logits.transpose(1, 2)
    assert loss == pytest.approx(torch.nn.functional.cross_entropy(logits, ids + 1).item())


def test_texts_are_classified_as_if_there_were_no_padding():
    tiny_lm.save()
    data = pipeline_of("dataset=text", samples.text(), "dataset.tokenizer=tiny")
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=500, num_hidden_layers=1, **sizes)
    model = transformers.BertForSequenceClassification(config)
    args = transformers.TrainingArguments("run", use_cpu=True, disable_tqdm=True)
    predicted = Noting(model, args, **data).predict("val")
    view = data["pipeline"].factory().view("val")
    rows = [view[n] for n in range(len(view))]
    assert predicted.label_ids.tolist() == [int(each["label"]) for each in rows]
    alone = torch.cat([model(torch.as_tensor(each["tokens"])[None]).logits for each in rows])
    assert np.allclose(predicted.predictions, alone.detach(), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    ("example", "data", "checkpoint"),
    [
        ("accelerate_loop.py", "lines.txt", "step-20"),
        ("transformers_trainer.py", "dataset=chat dataset.path=chats.jsonl", "checkpoint-10"),
    ],
)
def test_the_example_resumes(example, data, checkpoint, monkeypatch):
    samples.chat()
    Path("lines.txt").write_text("".join(f"the cat is {n}{' a' * (n % 4)}\n" for n in range(62)))
    for more in ([], ["--resume", f"run/{checkpoint}", "--output", "resumed"]):
        monkeypatch.setattr(sys, "argv", [example, "tiny", *data.split(), *more])
        runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    start, unbroken, resumed = (
        load_file(f"{folder}/model.safetensors") for folder in ("tiny", "run", "resumed")
    )
    assert all(torch.equal(unbroken[name], resumed[name]) for name in start)
    assert not torch.equal(start["lm_head.weight"], unbroken["lm_head.weight"])
