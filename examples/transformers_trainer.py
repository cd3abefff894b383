"""Fine-tuning with transformers' Trainer, on data that is declared in datamod's config.

python transformers_trainer.py HuggingFaceTB/SmolLM2-135M-Instruct \
    dataset=chat dataset.path=chats.jsonl dataset.pack=1024 loader.batch_size=2

Add `--resume run/checkpoint-10` to go on from there.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import datamod
from datamod.integrations.transformers import TrainerMixin


class DataTrainer(TrainerMixin, Trainer):
    pass


def train(pretrained, overrides, epochs, save_every, output, resume):
    config = datamod.compose([*overrides, f"dataset.tokenizer='{pretrained}'"])
    trainer = DataTrainer(
        AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32),
        TrainingArguments(
            output, num_train_epochs=epochs, save_steps=save_every, eval_strategy="epoch"
        ),
        pipeline=datamod.DataPipeline.from_config(config),
    )
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pretrained", help="a model's name or folder")
    parser.add_argument("overrides", nargs="+", help="datamod's, as for train.py")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=10, help="steps")
    parser.add_argument("--output", default="run")
    parser.add_argument("--resume")
    train(**vars(parser.parse_args()))
