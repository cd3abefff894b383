"""An ordinary Accelerate script, in which only the import of DataLoader has changed.

python accelerate_loop.py HuggingFaceTB/SmolLM2-135M lines.txt
accelerate launch --num_processes 2 accelerate_loop.py HuggingFaceTB/SmolLM2-135M lines.txt
python accelerate_loop.py HuggingFaceTB/SmolLM2-135M lines.txt --resume run/step-10
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.utils import set_seed
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from datamod import DataLoader


def train(pretrained, text, epochs, save_every, output, resume):
    set_seed(0)
    accelerator = Accelerator(gradient_accumulation_steps=2)
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = filter(str.strip, text.read_text("utf-8").splitlines())
    rows = [tokenizer(line, truncation=True, max_length=256) for line in lines]
    held_out, collate = len(rows) // 10 + 1, DataCollatorForLanguageModeling(tokenizer, mlm=False)
    training = DataLoader(rows[held_out:], batch_size=4, shuffle=True, collate_fn=collate)
    validation = DataLoader(rows[:held_out], batch_size=4, collate_fn=collate)
    model = AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    model, optimizer, training, validation = accelerator.prepare(
        model, optimizer, training, validation
    )

    step = 0
    if resume:
        accelerator.load_state(resume)
        step = int(resume.name.removeprefix("step-"))
    for epoch in range(step // len(training), epochs):
        model.train()
        for batch in skip_first_batches(training, step % len(training)):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
            if (step := step + 1) % save_every == 0 and accelerator.sync_gradients:
                accelerator.save_state(output / f"step-{step}")
        accelerator.print(f"epoch {epoch}: {evaluate(accelerator, model, validation)}")
    accelerator.save_model(model, output)
    accelerator.end_training()


@torch.no_grad()
def evaluate(accelerator, model, loader):
    model.eval()
    sums = []
    for batch in loader:
        targets = batch.pop("labels")[:, 1:]
        logits = model(**batch).logits[:, :-1].transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        of_each_row = torch.stack([losses.sum(1), (targets != -100).sum(1)], 1)
        sums.append(accelerator.gather_for_metrics(of_each_row))
    loss, tokens = torch.cat(sums).sum(0)
    return f"loss {loss / tokens:.4f} on {sum(map(len, sums))} rows"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pretrained", help="a model's name or folder")
    parser.add_argument("text", type=Path, help="a file with a document on each line")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=10, help="batches")
    parser.add_argument("--output", type=Path, default=Path("run"))
    parser.add_argument("--resume", type=Path)
    train(**vars(parser.parse_args()))
