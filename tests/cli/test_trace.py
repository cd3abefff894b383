"""`datamod trace` and `skip_steps`, against what a real Trainer was given."""

import csv
import io
import json
import shutil
from base64 import b64decode
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import datamod
from datamod.cli.commands import resume, trace
from datamod.errors import ConfigError, StateError
from datamod.training.run import fit
from tests import samples
from tests.ranks import on_ranks
from tests.runs import train, varied

WITNESS = "+trainer.callbacks=[{_target_:tests.cli.test_trace.Witness}] trainer.accelerator=cpu"
TABLE = f"dataset=table dataset.path=a.csv dataset.label=label dataset.keep=[own] {WITNESS}"
MIXTURE = (
    "dataset=mixture dataset.parts={a:{name:table,path:a.csv,label:label,keep:[own]},"
    f"b:{{name:table,path:b.csv,label:label,keep:[own]}}}} {WITNESS}"
)


class Witness(lightning.Callback):
    """Writes down each batch that is learnt from. Its rows say where in the files they are."""

    def on_train_batch_start(self, trainer, module, batch, number):
        self.batch = batch

    def on_before_backward(self, trainer, module, loss):
        assert trainer.fit_loop.epoch_loop._batches_that_stepped == trainer.global_step  # in logs
        with open(f"seen{trainer.global_rank}", "a") as file:
            print(json.dumps([trainer.global_step, self.batch["own"]]), file=file)


@pytest.fixture(autouse=True)
def tables():
    for name, count in (("a.csv", 50), ("b.csv", 27)):
        rows = [(n % 7, "yn"[n % 2], f"{name}:{n + 2}") for n in range(count)]
        samples.write_csv(name, ["x", "label", "own"], rows)


def witnessed():
    """For each step since the last call, its rows as `traced` gives them."""
    steps = defaultdict(list)
    for file in sorted(Path().glob("seen*")):
        for step, rows in map(json.loads, file.read_text().splitlines()):
            steps[step] += [f"{file.name[4:]} {row}" for row in rows]
        file.unlink()
    return dict(steps)


def traced(step, *more, run="run"):
    with redirect_stdout(io.StringIO()) as out:
        trace.main([run, f"--step={step}", *more])
    lines = csv.DictReader(io.StringIO(out.getvalue()))
    return [f"{line['rank']} {line.get('file')}:{line.get('file_row')}" for line in lines]


def assert_traced(steps):
    assert sorted(steps) == list(range(len(steps)))
    assert {step: traced(step) for step in steps} == steps
    with pytest.raises(ConfigError, match="has not reached step"):
        traced(len(steps))


def on_table(keys):
    fit(varied(TABLE, keys), Path("run"))


def fit_in_run(overrides):
    fit(datamod.compose(f"trainer.enable_progress_bar=false {overrides}".split()), Path("run"))


@pytest.mark.slow
def test_every_step_across_resumes_that_change_ranks_batches_and_shares():
    last, pair = "ckpt_path=run/checkpoints/last.ckpt", "trainer.devices=2 +trainer.strategy=ddp"
    common = f"{MIXTURE} +trainer.accumulate_grad_batches=3 loader.batch_size"
    fit_in_run(f"{common}=5 trainer.max_steps=2 sampler.shares=[1,1] loader.num_workers=2")
    steps = witnessed()
    second = f"{common}=3 trainer.max_steps=7 sampler.shares=[1,3] {last} {pair} skip_steps=[[5,5]]"
    on_ranks(2, fit_in_run, second)
    steps |= witnessed()
    assert 5 not in steps
    assert traced(6, "--rank=1") == [row for row in steps[6] if row[0] == "1"] != []
    fit_in_run(f"{common}=7 trainer.max_steps=12 sampler.shares=[5,1] {last}")
    assert_traced(steps | witnessed() | {5: traced(5)})
    with pytest.raises(ConfigError, match="no rank 1 at step 7"):
        traced(7, "--rank=1")


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "sampler=custom sampler.source._target_=tests.pipeline.test_tracing.ShufflesInPlace "
        "loader.batch_size=8",
        "batch_sampler=grouped batch_sampler.by=label batch_sampler.batch_size=8 "
        "+trainer.limit_train_batches=3",
    ],
)
def test_other_orders_over_several_epochs(overrides):
    fit_in_run(f"{TABLE} {overrides} +trainer.accumulate_grad_batches=2 trainer.max_steps=4")
    resume.main(["run", "trainer.max_steps=8"])
    assert_traced(witnessed())


@pytest.mark.slow
def test_skipped_steps_are_not_learnt_and_the_others_keep_their_numbers():
    settings = "trainer.accumulate_grad_batches=2 trainer.log_every_n_steps=1"
    on_table(f"{settings} trainer.max_steps=9")
    plain = witnessed()
    on_table(f"{settings} trainer.max_steps=1")
    shutil.copy("run/checkpoints/last.ckpt", "run/early.ckpt")
    resume.main(["run", "skip_steps=[[2,3],[5,6]]", "trainer.max_steps=4"])
    on_table(
        f"{settings} trainer.max_steps=9 ckpt_path=run/checkpoints/last.ckpt"
    )  # from the state
    assert witnessed() == {step: plain[step] for step in (0, 1, 4, 7, 8)}
    assert_traced(plain)
    with pytest.raises(ConfigError, match=r"up to 8.\nAdd ckpt_path=run.early.ckpt, .* step 1"):
        resume.main(["run", "skip_steps=[[1,20]]"])  # the run has ended
    losses = Path("run/row_losses.npz").read_bytes()
    with pytest.raises(ConfigError, match="datamod train --from run"):
        resume.main(["run", "ckpt_path=run/early.ckpt", "skip_steps=[[0,1]]"])
    assert Path("run/row_losses.npz").read_bytes() == losses

    # Back to an earlier checkpoint, whose line of steps is then the one that counts.
    resume.main(["run", "ckpt_path=run/early.ckpt", "loader.batch_size=3", "trainer.max_steps=5"])
    assert_traced({0: plain[0]} | witnessed())


class Stop(lightning.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 4:
            raise KeyError("a crash")


@pytest.mark.slow
def test_a_crashed_run_and_the_steps_in_its_logs(capsys):
    crash = TABLE.replace("}]", "},{_target_:tests.cli.test_trace.Stop}]")
    with pytest.raises(KeyError):
        train(f"{crash} checkpoint_every=2 +trainer.log_every_n_steps=1")
    assert traced(3) == witnessed()[3]
    assert "may not have come so far" in capsys.readouterr().err
    with open("run/steps.jsonl", "a") as file:
        file.write('{"version": 1, "le')
    resume.main(["run", "trainer.callbacks=[]", "trainer.max_steps=5", "skip_steps=[[3,3]]"])
    with open(max(Path("run").glob("logs_*/metrics.csv"))) as file:
        lines = list(csv.DictReader(file))
    losses = {line["step"]: float(line["train/loss"]) for line in lines if line["train/loss"]}
    assert list(losses) == ["2", "4"]
    assert len(traced(4)) == 8


@pytest.mark.slow
def test_what_cannot_be_told_is_refused():
    on_table("trainer.max_steps=2")
    shutil.move("a.csv", "moved.csv")
    assert traced(1, "dataset.path=moved.csv")[0].startswith("0 moved.csv:")
    with pytest.raises(ConfigError, match="is not what the run had"):
        traced(1, "seed=1")
    Path("a.csv").write_text(Path("moved.csv").read_text().replace("3,", "4,"))
    with pytest.raises(ConfigError, match="data has changed since the run"):
        traced(1)
    shutil.move("moved.csv", "a.csv")

    record = Path("run/steps.jsonl")
    record.write_text(record.read_text().replace('"version": 1', '"version": 2', 1))
    with pytest.raises(StateError, match="version"):
        traced(1)
    record.unlink()  # as release 0.1 left its runs
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    del config["loss"], config["skip_steps"]
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    saved = torch.load("run/checkpoints/last.ckpt")
    del saved["callbacks"]["KeepSteps"]
    torch.save(saved, "run/checkpoints/last.ckpt")
    with pytest.raises(ConfigError, match="ranks and resumes are not known"):
        traced(1)
    resume.main(["run", "trainer.max_steps=3"])
    assert traced(2) == witnessed()[2]
    with pytest.raises(ConfigError, match="Step 1 was before the run resumed from"):
        traced(1)


class KeepsImages(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, number):
        np.save(f"step{trainer.global_step}.npy", batch["image"])


@pytest.mark.slow
def test_the_page_shows_the_pixels_that_the_model_got():
    train(
        f"dataset=image_folder {samples.image_folder()} loader.batch_size=30 trainer.max_steps=4 "
        "loader.num_workers=2 +trainer.callbacks=[{_target_:tests.cli.test_trace.KeepsImages}] "
        "transform=cifar"
    )
    traced(3, "--html=step.html")
    parts = Path("step.html").read_text().split("base64,")[1:]
    shown = [np.asarray(Image.open(io.BytesIO(b64decode(p.partition('"')[0])))) for p in parts]
    given = np.load("step3.npy")
    assert len(shown) == len(given)
    for picture, image in zip(shown, given):
        assert np.corrcoef(np.atleast_3d(picture)[..., 0].ravel(), image[0].ravel())[0, 1] > 0.999
