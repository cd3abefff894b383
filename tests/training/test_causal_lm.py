import json
import shutil
import signal
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch

import datamod
from datamod.errors import ConfigError
from datamod.training.causal_lm import CausalLM
from tests import samples, tiny_lm
from tests.fitting import trainer
from tests.runs import QUIET, build, train
from tests.support import ROOT, run

pytestmark = pytest.mark.slow
MODEL = "model=causal_lm model.pretrained=tiny"


@pytest.fixture
def chat():
    return f"dataset=chat {samples.chat()}"


def loss_of(rows, network=None):
    """By transformers' own loss, a row at a time, over all tokens that have a label."""
    network, total, count = network or tiny_lm.model(), 0, 0
    for row in rows:
        batch = {name: torch.as_tensor(row[name])[None].long() for name in ("input_ids", "labels")}
        tokens = int((batch["labels"][0, 1:] != -100).sum())
        total, count = total + network(**batch).loss * tokens, count + tokens
    return total / count


def rows_of(module, split):
    return [module.pipeline.factory().data.dataset[row] for row in module.indices(split)]


def sharp_model():
    """Its loss depends clearly on what each token attends to."""
    return tiny_lm.model(initializer_range=0.5)


class Gradients(lightning.Callback):
    def on_train_batch_end(self, trainer, model, *_):
        self.values = [each.grad.clone() for each in model.parameters()]


@pytest.mark.parametrize(
    "layout",
    ["", "dataset.pack=64", "collate=pack", "collate=pad collate.side=left collate.mask=true"],
)
def test_the_loss_and_its_gradient_are_those_of_each_row_alone(chat, layout):
    """In one training step, and in validation batches of unequal size."""
    rows = "split=given split.train=[0,1,2,3,4,5] split.val=[6,7,8,9,10,11,12,13]"
    module, network = build(f"{chat} {layout} {rows} loader.batch_size=6"), sharp_model()
    model = CausalLM(sharp_model(), module.info, lr=0, tokens_at_once=70)
    (fitting := trainer(max_epochs=1, callbacks=[gradients := Gradients()])).fit(model, module)
    expected = loss_of(rows_of(module, "val"), network).item()
    assert fitting.callback_metrics["val/loss"].item() == pytest.approx(expected, rel=1e-5)
    loss_of(rows_of(module, "train"), network).backward()
    expected = [each.grad for each in network.parameters()]
    torch.testing.assert_close(gradients.values, expected, atol=1e-5, rtol=1e-3)


def test_each_named_loader_has_its_loss_and_all_tokens_count_alike(chat):
    module = build(chat)
    loaders = {"few": module.val_dataloader(), "many": module.train_dataloader()}
    few, many = rows_of(module, "val"), rows_of(module, "train")
    metrics = trainer().validate(CausalLM(sharp_model(), module.info, 0), loaders, verbose=False)
    rows = {"val/few/loss": few, "val/many/loss": many, "val/loss": few + many}
    expected = {name: loss_of(each, sharp_model()).item() for name, each in rows.items()}
    assert metrics[0] == pytest.approx(expected, rel=1e-5)


def test_windows_are_not_shifted_twice():
    np.save("tokens.npy", tokens := np.random.default_rng(0).integers(0, 300, 161))
    module = build("dataset=text dataset.path=tokens.npy dataset.window=16")
    windows = [tokens[row * 16 : row * 16 + 17] for row in module.indices("val")]
    expected = loss_of([{"input_ids": w, "labels": w} for w in windows], sharp_model()).item()
    metrics = trainer().validate(CausalLM(sharp_model(), module.info, 0), module, verbose=False)
    assert metrics[0]["val/loss"] == pytest.approx(expected, rel=1e-5)


def test_a_run_lowers_the_loss_and_leaves_a_model_that_transformers_loads(chat):
    from transformers import AutoModelForCausalLM

    assert datamod.compose(MODEL.split()).model.lr == 2e-5
    assert datamod.compose([*MODEL.split(), "lr=0.1"]).model.lr == 0.1
    metrics = train(f"{chat} {MODEL} dataset.pack=64 trainer.max_epochs=2")
    rows = rows_of(build(chat), "val")
    saved = loss_of(rows, AutoModelForCausalLM.from_pretrained("run/model")).item()
    assert metrics["val/loss"] == pytest.approx(saved, rel=1e-5) and saved < loss_of(rows) - 1e-3


def test_accumulated_batches_count_by_their_tokens(chat):
    """In a step of three unequal batches, where four are asked for."""
    rows = "split=given split.train=[0,1,2,3,4,5,6] split.val=[7]"
    module, network = build(f"{chat} {rows} loader.batch_size=3"), sharp_model()
    fitting = trainer(max_epochs=1, accumulate_grad_batches=4, callbacks=[kept := Gradients()])
    fitting.fit(CausalLM(sharp_model(), module.info, lr=0), module)
    loss_of(rows_of(module, "train"), network).backward()
    expected = [each.grad for each in network.parameters()]
    torch.testing.assert_close(kept.values, expected, atol=1e-5, rtol=1e-3)


def test_the_saved_tokenizer_writes_a_chat_as_training_did(chat):
    from transformers import AutoTokenizer

    Path("own.jinja").write_text("{{ greeting }}" + tiny_lm.TEMPLATE)
    own = "dataset.template=own.jinja +dataset.template_args={greeting:good}"
    train(f"{chat} {own} {MODEL} trainer.max_steps=1")
    messages = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "is red"}]
    original = tiny_lm.tokenizer(Path("own.jinja").read_text())
    saved = AutoTokenizer.from_pretrained("run/model")
    assert saved.apply_chat_template(messages) == original.apply_chat_template(
        messages, greeting="good"
    )
    assert saved.apply_chat_template(messages, tokenize=False, greeting="bad").startswith("bad")


@pytest.mark.parametrize("file", ["bare/tokenizer.json", "bare/mine.json"])
def test_a_tokenizer_that_is_one_file_is_saved_too(file):
    from transformers import AutoTokenizer

    Path("corpus.txt").write_text("the cat is red\n" * 40)
    Path("bare").mkdir()
    shutil.copy(tiny_lm.save() / "tokenizer.json", file)
    text = f"dataset=text dataset.path=corpus.txt dataset.tokenizer={file} dataset.window=8"
    train(f"{text} dataset.end_token='{tiny_lm.END}' {MODEL} trainer.max_steps=1")
    saved = AutoTokenizer.from_pretrained("run/model")
    assert saved.encode("the cat is bad") == tiny_lm.tokenizer().encode("the cat is bad")


def test_ready_ids_get_the_models_own_tokenizer_if_it_has_one():
    from transformers import AutoTokenizer

    np.save("tokens.npy", np.arange(161))
    settings = f"dataset=text dataset.path=tokens.npy dataset.window=16 {MODEL} trainer.max_steps=1"
    tiny_lm.model().save_pretrained("tiny")
    train(settings)
    assert not any(Path("run/model").glob("tokenizer*"))
    tiny_lm.save_tokenizer()
    train(settings)
    assert AutoTokenizer.from_pretrained("run/model").chat_template == tiny_lm.TEMPLATE


def test_a_model_that_joins_a_packs_samples_or_runs_out_of_positions_is_refused(chat):
    from transformers import AutoConfig, AutoModelForCausalLM

    def validate(kind, **settings):
        config = AutoConfig.for_model(
            kind, vocab_size=400, hidden_size=8, n_layer=1, n_head=1, **settings
        )
        model = CausalLM(AutoModelForCausalLM.from_config(config), module.info, 0)
        return trainer().validate(model, module, verbose=False)

    module = build(f"{chat} dataset.pack=64")
    assert validate("gpt2", n_positions=64)[0]["val/loss"] > 0
    with pytest.raises(ConfigError, match="but the model takes 8"):
        validate("gpt2", n_positions=8)
    with pytest.raises(ConfigError, match="BloomForCausalLM lets the samples of a pack attend"):
        validate("bloom")


@pytest.mark.parametrize("key", ["window", "pack"])
def test_it_trains_on_documents(key):
    Path("corpus.txt").write_text("".join(f"the cat is {n} red\n" for n in range(40)))
    text = f"dataset=text dataset.path=corpus.txt dataset.tokenizer={tiny_lm.save()}"
    metrics = train(f"{text} dataset.{key}=16 {MODEL} lr=0.03 trainer.max_epochs=2")
    assert metrics["val/loss"] < 5  # guessing among 357 tokens gives 5.9


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("", "Add model=causal_lm"),
        ("model=causal_lm", "needs model.pretrained"),
        ("model=causal_lm model.pretrained=./gone", "is not a folder"),
        ("model=causal_lm model.pretrained=small", "357 token ids, but model.pretrained knows 99"),
        (f"{MODEL} collate=pad collate.side=left", "Add collate.mask=true"),
    ],
)
def test_a_mistake_names_its_way_out(chat, overrides, words):
    tiny_lm.model(vocab_size=99).save_pretrained("small")
    with pytest.raises(ConfigError, match=words):
        train(f"{chat} {overrides}")


class Kill(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 8 and not trainer.ckpt_path:
            signal.raise_signal(signal.SIGKILL)


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_run_ends_with_the_same_weights(chat):
    tiny_lm.save(attention_dropout=0.3)
    settings = (
        f"{chat} {MODEL} dataset.pack=64 model.tokens_at_once=64 lr=0.01 checkpoint_every=3 "
        "trainer.max_epochs=4"
    )
    whole = train(settings)
    shutil.move("run", "whole")
    kill = "trainer.callbacks=[{_target_:tests.training.test_causal_lm.Kill}]"
    command = [ROOT / "train.py", *f"{QUIET} {settings} {kill} hydra.run.dir=run".split()]
    run(*command, status=-signal.SIGKILL)
    assert torch.load("run/checkpoints/last.ckpt")["global_step"] == 6
    assert train(f"{settings} ckpt_path=run/checkpoints/last.ckpt")["val/loss"] == whole["val/loss"]
    weights = [Path(name, "model/model.safetensors").read_bytes() for name in ("run", "whole")]
    assert weights[0] == weights[1] != Path("tiny/model.safetensors").read_bytes()


def test_two_ranks_count_each_row_once_and_weigh_tokens_as_one_does(chat):
    tiny_lm.save(initializer_range=0.5)
    # 50 training rows in one step, and validation rows that leave the second rank a filler batch.
    settings = f"{chat} {MODEL} split.val=3 split.test=7 lr=0.01 trainer.max_epochs=2"
    alone = train(f"{settings} loader.batch_size=50")
    ranks = "trainer.devices=2 trainer.strategy=ddp loader.batch_size=25 loader.equal_steps=true"
    run(ROOT / "train.py", *f"{settings} {ranks} hydra.run.dir=two".split())
    together = json.loads(Path("two/metrics.json").read_text())
    for name in ("val/loss", "test/loss"):
        assert together[name] == pytest.approx(alone[name], rel=1e-4)


def test_two_ranks_report_each_part_of_a_mixture_over_its_own_tokens():
    mixture = f"{samples.chats_and_text()} split.val=9 loader.batch_size=1"
    tiny_lm.save(initializer_range=0.5)
    ranks = "trainer.devices=2 trainer.strategy=ddp trainer.max_steps=2 lr=1e-12"
    run(ROOT / "train.py", *f"{mixture} {MODEL} {ranks} hydra.run.dir=two".split())
    reported, module = json.loads(Path("two/metrics.json").read_text()), build(mixture)
    chats = build("dataset=chat dataset.path=chats.jsonl dataset.tokenizer=tiny")
    labelled = {tuple(row["input_ids"]): row for row in chats.pipeline.factory().data.dataset}
    for name in ("val/web", "val/chats", "val"):
        ids = [row["input_ids"] for row in rows_of(module, name)]
        rows = [labelled.get(tuple(each), {"input_ids": each, "labels": each}) for each in ids]
        expected = loss_of(rows, sharp_model()).item()
        assert reported[f"{name}/loss"] == pytest.approx(expected, rel=1e-4)
