"""Models of transformers, named by `_target_`, which are called as `model(**batch)`."""

import pytest

from datamod.errors import ConfigError
from tests import runs, samples, tiny_lm


def auto(task, folder):
    name = f"transformers.AutoModelFor{task}.from_pretrained"
    return f"model._target_={name} model.pretrained_model_name_or_path={folder}"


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
