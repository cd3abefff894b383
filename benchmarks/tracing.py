"""The time that `datamod trace` takes for a late step of a run on a billion rows.

    python benchmarks/tracing.py [--rows 1000000000]

The rows are Parquet shards of repeated values, which take little room. The run takes a step, and
its checkpoint is moved to near the end of the epoch, from where it takes one more.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import lightning
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

FILES, BATCH_SIZE = 100, 8


class Mean(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.mean = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch: dict[str, torch.Tensor], number: int) -> torch.Tensor:
        return (batch["x"] - self.mean).square().mean()


def write_shards(rows: int) -> None:
    Path("shards").mkdir()
    counts = np.arange(rows // FILES) // 1000
    table = pa.table({"x": (counts % 7).astype("f4")})
    pq.write_table(table, "shards/000.parquet", row_group_size=100_000, compression="zstd")
    for number in range(1, FILES):
        os.link("shards/000.parquet", f"shards/{number:03}.parquet")


def command(*arguments: str) -> str:
    """Runs it, prints its times, and returns its output."""
    before = os.times()
    text = subprocess.check_output([sys.executable, "-m", "datamod", *arguments], text=True)
    *_, user, system, wall = np.subtract(os.times(), before)
    print(f"datamod {arguments[0]:8} {wall:6.1f} s, {user + system:.1f} s of CPU", flush=True)
    return text


def move_checkpoint(step: int) -> None:
    """As if the run had come so far."""
    saved = torch.load(path := "run/checkpoints/last.ckpt")
    saved["global_step"], loops = step, saved["loops"]["fit_loop"]
    saved["DataModule"]["train"] |= {"step": step, "position": step * BATCH_SIZE}
    steps = loops["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    for progress in (loops["epoch_loop.batch_progress"], steps):
        for name in ("total", "current"):
            progress[name] = dict.fromkeys(progress[name], step)
    torch.save(saved, path)


def main(rows: int) -> None:
    write_shards(rows)
    data = (
        "dataset=shards dataset.path=shards dataset.fields={x:number} model._target_=tracing.Mean"
    )
    data += " split=hash split.by=shard split.val=0.05"
    quick = f"trainer.max_steps=1 loader.batch_size={BATCH_SIZE} loader.num_workers=0"
    command("train", *data.split(), *quick.split(), "hydra.run.dir=run")
    move_checkpoint(step := int(0.75 * rows / BATCH_SIZE))
    command("resume", "run", f"trainer.max_steps={step + 1}")
    header, first, *others = command("trace", "run", f"--step={step}").splitlines()
    print(
        f"step {step:,} of a run on {rows:,} rows has {1 + len(others)}:", header, first, sep="\n"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**9)
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")]
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)  # for the model
        os.chdir(folder)
        os.environ["DATAMOD_CACHE"] = os.path.join(folder, "cache")
        main(parser.parse_args().rows)
