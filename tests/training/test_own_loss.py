"""Models of transformers, named by `_target_`, which are called as `model(**batch)`."""

import json
from pathlib import Path

import pytest
import torch

from datamod.errors import ConfigError
from tests import runs, samples, tiny_encoders, tiny_lm
from tests.tiny_encoders import auto, job


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["", "dataset.pack=64", "collate=pad collate.side=left collate.mask=true"]
)
def test_a_causal_model_has_the_loss_that_causal_lm_gives_it(layout):
    (
        tiny_lm.save(),
        samples.write_jsonl("chat.jsonl", [{"messages": m} for m in samples.conversations()]),
    )
    data = f"dataset=chat dataset.path=chat.jsonl dataset.tokenizer=tiny {layout} lr=0"
    data += " loader.batch_size=3 trainer.max_steps=1"
    expected = runs.train(f"{data} model=causal_lm model.pretrained=tiny")["val/loss"]
    found = runs.train(f"{data} {auto('CausalLM', 'tiny')}")["val/loss"]
    assert found == pytest.approx(expected, rel=1e-3 if "left" in layout else 1e-5)


def test_ids_as_labels_are_refused_for_a_network_without_a_loss():
    rows = [{"input_ids": [5] * (2 + n % 4), "labels": [n % 2] * (2 + n % 4)} for n in range(20)]
    samples.write_jsonl("ner.jsonl", rows)
    model = "model._target_=torch.nn.Embedding model.num_embeddings=9 model.embedding_dim=2"
    with pytest.raises(ConfigError, match="for which Embedding has no loss"):
        runs.train(
            f"dataset=table dataset.path=ner.jsonl dataset.fields={{input_ids:text}} {model}"
        )


def weights():
    return torch.load("run/checkpoints/last.ckpt", weights_only=True)["state_dict"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("SequenceClassification", ["bad", "good"]),
        ("Seq2SeqLM", ["bad", "good"]),
        ("TokenClassification", [["PER", None, "O", "LOC"], ["O", "O", "O", "PER", None]]),
    ],
)
def test_it_learns_scores_as_the_model_does_and_predicts_on_rows_without_labels(task, expected):
    overrides = job(task)
    metrics = runs.train(f"{overrides} trainer.max_epochs=8")
    data = runs.build(f"{overrides} loader.batch_size=64")
    load = getattr(pytest.importorskip("transformers"), f"AutoModelFor{task}").from_pretrained
    network = load("tiny", num_labels=data.info.num_classes or 2)
    network.load_state_dict({n.removeprefix("network."): w for n, w in weights().items()})
    (batch,) = data.val_dataloader()
    del batch["id"]
    assert metrics["val/loss"] == pytest.approx(network(**batch).loss.item(), rel=1e-3)
    new = [
        {"a": "anna \u200b cats paris", "b": " bad dog"},
        {"a": "cats cats cats anna in", "b": " good dog"},
    ]
    found = runs.predictions(f"dataset.path={samples.write_jsonl('new.jsonl', new)}")
    read = json.loads if task == "TokenClassification" else str
    assert [read(row["prediction"]) for row in found] == expected
    assert metrics.get("val/acc", 1) == 1 and ("val/acc" in metrics) == (task != "Seq2SeqLM")


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_weights():
    overrides = job("TokenClassification") + " trainer.accumulate_grad_batches=2"
    runs.train(f"{overrides} trainer.max_steps=6")
    whole = weights()
    runs.train(f"{overrides} trainer.max_steps=2")
    Path("run/checkpoints/last.ckpt").rename("early.ckpt")
    runs.train(f"{overrides} trainer.max_steps=6 ckpt_path=early.ckpt")
    assert all(torch.equal(whole[name], each) for name, each in weights().items())


@pytest.mark.slow
def test_a_model_of_another_task_is_refused():
    with pytest.raises(ConfigError, match="need an output for each token"):
        runs.train(job("TokenClassification").replace("ForToken", "ForSequence"))
    with pytest.raises(ConfigError, match="has no encoder and decoder"):
        runs.train(f"{job('Seq2SeqLM')} {auto('CausalLM', tiny_lm.save('llama'))}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "label", "words"), [(513, 0, "max_length=512"), (3, 2, "Set model.num_labels")]
)
def test_rows_that_the_model_cannot_take_are_refused(length, label, words):
    tiny_encoders.save_bert()
    samples.write_jsonl("ner.jsonl", [{"input_ids": [5] * length, "labels": [label] * length}] * 5)
    data = "dataset=table dataset.path=ner.jsonl dataset.fields={input_ids:text}"
    with pytest.raises(ConfigError, match=words):
        runs.train(f"{data} {auto('TokenClassification', 'tiny')}")
