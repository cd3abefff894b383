"""TRL's trainers on a pipeline, with their own data path as the oracle."""

import json
import random

import pytest
import torch

import datamod
from datamod.errors import ConfigError, DataWarning
from datamod.integrations.transformers import TrainerMixin
from tests import samples, tiny_lm
from tests.datasets.chat.support import answer, user
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 3,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 1,
    "learning_rate": 0.01,
    "logging_steps": 1,
    "eval_strategy": "epoch",
    "save_strategy": "no",
    "activation_checkpointing": False,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
}
# With nothing after a turn's end token, which TRL counts to a completion and we do not.
BARE = tiny_lm.TEMPLATE.replace("<|end|>\n", "<|end|>")
MARKED = (
    "{% for m in messages %}{{ '<|start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|end|>' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<|end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
)
FORMS = {
    "prompted": lambda q, a, b: {
        "prompt": [user(q)],
        "chosen": [answer(a)],
        "rejected": [answer(b)],
    },
    "whole": lambda q, a, b: {
        "chosen": [user(a), answer(q), user(q), answer(a)],
        "rejected": [user(a), answer(q), user(q), answer(b)],
    },
    "texts": lambda q, a, b: {"prompt": q, "chosen": f" {a}", "rejected": f" {b}"},
    "whole texts": lambda q, a, b: {"chosen": f"{q} 1{a}", "rejected": f"{q} 2{b}"},
    "messages": lambda q, a, b: {"messages": [user(q), answer(a), user(b), answer(q)]},
    "completions": lambda q, a, b: {"prompt": [user(q)], "completion": [answer(a)]},
}


@pytest.fixture(autouse=True)
def fresh_state():
    pytest.importorskip("trl")
    yield
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def write(form, template=tiny_lm.TEMPLATE):
    """Thirteen rows to train on and five to evaluate, so that no last batch or step is full."""
    draw, words = random.Random(0), ["the", "cat", "dog", "is", "red", "zebra", "7"]
    texts = [" ".join(draw.choices(words, k=draw.randint(1, 7))) for _ in range(54)]
    rows = [FORMS[form](*texts[start : start + 3]) for start in range(0, 54, 3)]
    samples.write_jsonl("rows.jsonl", rows)
    tiny_lm.save_tokenizer(template=template)
    return rows


def pipeline_of(loader=None, **keys):
    dataset = {"name": "chat", "path": "rows.jsonl", "tokenizer": "tiny", **keys}
    return datamod.DataPipeline(dataset, split={"val": 5}, **loader or {})


def trainer_of(method, data, **arguments):
    import transformers
    import trl

    base = getattr(trl, f"{method}Trainer")
    kind = type("Mixed", (TrainerMixin, base), {}) if "pipeline" in data else base
    args = getattr(trl, f"{method}Config")("run", **ARGUMENTS | arguments)
    models = [tiny_lm.model(num_hidden_layers=1) for _ in range(2 if method == "DPO" else 1)]
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    return kind(*models, args, processing_class=tokenizer, **data)


def check_against_trl(method, rows, keys, both, theirs):
    from datasets import Dataset

    pipeline = pipeline_of({"shuffle": False}, **keys)
    data = {
        name: Dataset.from_list([rows[row] for row in pipeline.indices(split)])
        for name, split in (("train_dataset", "train"), ("eval_dataset", "val"))
    }
    mixed = trainer_of(method, {"pipeline": pipeline}, **both)
    stock = trainer_of(method, data, train_sampling_strategy="sequential", **both | theirs)
    logs = []
    for trainer in (mixed, stock):
        trainer.train()
        entries = trainer.state.log_history[:-1]
        logs.append([{k: v for k, v in each.items() if not is_timed(k)} for each in entries])
    assert "loss" in logs[0][0] and "eval_loss" in logs[0][-1]
    for ours, expected in zip(*logs, strict=True):
        assert ours == pytest.approx(expected, rel=1e-5, abs=1e-6), (ours, expected)
    assert mixed.model.generation_config == stock.model.generation_config
    return mixed


def is_timed(name):
    return name.endswith(("runtime", "per_second"))


@pytest.mark.parametrize(
    ("form", "keys", "arguments"),
    [
        ("prompted", {}, {}),
        ("whole", {}, {"loss_type": ["ipo"], "pad_to_multiple_of": 16}),
        ("whole texts", {}, {}),
        ("texts", {"template": "none", "max_length": 16}, {"max_length": 16}),
    ],
)
def test_dpo_logs_what_it_does_on_its_own_data(form, keys, arguments):
    mixed = check_against_trl("DPO", write(form), keys, arguments, {})
    width = next(iter(mixed.get_train_dataloader()))["input_ids"].shape[1]
    assert width % arguments.get("pad_to_multiple_of", 1) == 0


@pytest.mark.parametrize(
    ("form", "template", "keys", "theirs"),
    [
        ("messages", tiny_lm.TEMPLATE, {"train_on": "all"}, {}),
        ("messages", MARKED, {}, {"assistant_only_loss": True}),
        ("completions", BARE, {}, {}),
    ],
    ids=["all", "answers", "completions"],
)
def test_sft_logs_what_it_does_on_its_own_data(form, template, keys, theirs):
    check_against_trl("SFT", write(form, template), keys, {"pad_to_multiple_of": 8}, theirs)


def test_packs_have_the_loss_of_their_samples():
    write("messages")
    packed, alone = (
        trainer_of("SFT", {"pipeline": pipeline_of(**keys)}, per_device_eval_batch_size=5)
        for keys in ({"pack": 128}, {})
    )
    assert packed.evaluate()["eval_loss"] == pytest.approx(alone.evaluate()["eval_loss"])


def check_resumes(method, **keys):
    def run(*checkpoint, **arguments):
        data = {"pipeline": pipeline_of(**keys)}
        trainer = trainer_of(method, data, max_steps=7, eval_strategy="no", **arguments)
        trainer.train(*checkpoint)
        trainer.accelerator.wait_for_everyone()
        return list(trainer.model.parameters())

    unbroken = run(save_strategy="steps", save_steps=5)
    assert all(map(torch.equal, unbroken, run("run/checkpoint-5")))


@pytest.mark.parametrize(
    ("method", "form", "keys"), [("DPO", "prompted", {}), ("SFT", "messages", {"pack": 96})]
)
def test_a_resume_ends_with_the_same_weights(method, form, keys):
    write(form)
    check_resumes(method, **keys)


@pytest.mark.parametrize(
    ("method", "form", "arguments", "message"),
    [
        ("SFT", "prompted", {}, "SFTTrainer does not compare answers"),
        ("DPO", "messages", {}, "DPOTrainer needs preference pairs"),
        ("SFT", "messages", {"packing": True}, "packing=True has no effect"),
        ("SFT", "messages", {"max_length": 20}, "dataset.max_length=20"),
        ("SFT", "messages", {"data_seed": 5}, "data_seed=5 has no effect"),
        ("DPO", "prompted", {"dataloader_drop_last": True}, "loader.drop_last"),
        ("DPO", "prompted", {"precompute_ref_log_probs": True}, "precompute_ref_log_probs=True"),
    ],
)
def test_what_would_be_passed_over_is_refused(method, form, arguments, message):
    write(form)
    with pytest.raises(ConfigError, match=message):
        trainer_of(method, {"pipeline": pipeline_of()}, **arguments)


def test_plain_trainer_refuses_pairs_and_warns_of_idle_arguments():
    import transformers

    write("prompted")
    kind = type("Mixed", (TrainerMixin, transformers.Trainer), {})
    args = transformers.TrainingArguments("run", use_cpu=True, dataloader_num_workers=2)
    with (
        pytest.warns(DataWarning, match="dataloader_num_workers=2 has no effect"),
        pytest.raises(ConfigError, match="LlamaForCausalLM does not compare answers"),
    ):
        kind(tiny_lm.model(), args, pipeline=pipeline_of())


def on_each_of_two_ranks():
    with open("rows.jsonl") as lines:
        check_against_trl("DPO", list(map(json.loads, lines)), {}, {}, {})
    check_resumes("DPO")


def test_two_ranks():
    write("prompted")
    on_ranks(2, on_each_of_two_ranks, seconds=240)
