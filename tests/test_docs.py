import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from hydra.core.hydra_config import HydraConfig
from PIL import Image, ImageOps

from datamod.config import registry
from datamod.config.hydra.compose import Composer
from datamod.config.hydra.jobs import check_job
from datamod.errors import Faults
from datamod.sweeps.plan import plan_sweep
from tests import samples
from tests.support import ROOT, run

PATHS = {path.name: path for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
PAGES = {name: path.read_text("utf-8") for name, path in PATHS.items()}
# These need a network, an extra or several processes; the tests of sweeps and ranks run their like.
ONLY_CHECKED = re.compile(
    r" -m |sweep=|devices=2|=fashion_mnist trainer|org/name|s3:|google-bert|google-t5|HuggingFaceTB"
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def run_python(page):
    exec("\n".join(blocks(page, "python")), {})


def commands_of(page):
    """The arguments of each `datamod` command on a page."""
    for line in "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines():
        line = line.rpartition("&& ")[2].replace("python train.py", "datamod train")
        if line.startswith("datamod "):
            yield shlex.split(line, comments=True)[1:]


def commands(only_checked):
    """Those of all pages but two, which have tests of their own."""
    found = [
        command
        for page in sorted(PAGES.keys() - {"tutorial.md", "runs.md"})
        for command in commands_of(page)
        if bool(ONLY_CHECKED.search(" ".join(command))) == only_checked
    ]
    assert found
    return found


def is_training(command):
    return command[0] == "train" and "--help" not in command


def run_briefly(listed):
    for command in filter(is_training, listed):
        command += ["trainer.limit_train_batches=2", "trainer.limit_val_batches=1"]
        if "max_epochs" not in " ".join(command):
            command.append("trainer.max_epochs=1")
    return run(ROOT / "tests/programs/commands.py", json.dumps(listed))


@pytest.fixture
def users_files(monkeypatch, tmp_path):
    """Whatever the commands name."""
    for name in ("mnist", "image_folder", "table", "text", "arrays", "huggingface"):
        samples.WRITERS[name]()
    samples.coco()
    samples.audio_folder()
    samples.series(hours=400)
    copies = {"data": "idx", "photos": "images", "pets": "images", "saved_folder": "saved"}
    for name, source in copies.items():
        shutil.copytree(source, name)
    for file in Path("photos").rglob("*.png"):  # init_from refuses those that were trained on
        ImageOps.invert(Image.open(file)).save(file)
    shutil.copy("arrays.npz", "data.npz")
    shutil.copy("table.csv", "new.csv")
    rows = Path("table.csv").read_text().partition("\n")[2]
    Path("penguins.csv").write_text(f"size,town,day,species,price\n{rows}")
    Path("flights.csv").write_text(f"size,town,time_hour,kind,arr_delay\n{rows}")
    Path("reviews.jsonl").write_text('{"text": "a b", "label": 0}\n{"text": "c", "label": 1}\n' * 9)
    Path("films.csv").write_text("year,genres\n" + "1950,war|drama\n1990,drama\n" * 9)
    Path("folder").mkdir()
    for names in (("features", "targets"), ("folder/embeddings", "folder/topic")):
        for name, array in zip(names, samples.pictures()):
            np.save(name, array)
    np.arange(1, 3000, dtype=np.uint16).tofile("train.bin")
    Path("my_data.py").write_text(
        "from datamod.datasets.ready.digits import load_digits as MyDataset\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


# The examples of these pages need files. Two are run with their commands below, and
# your-project.md with its YAML blocks by the tests of Hydra apps.
NEED_FILES = {"predicting.md", "tutorial.md", "your-project.md"}


@pytest.mark.parametrize(
    "page", sorted(page for page in PAGES.keys() - NEED_FILES if blocks(page, "python"))
)
def test_the_python_examples_run(page, monkeypatch):
    registry.options_of("sampler")  # installed packages must register before the table is swapped
    monkeypatch.setattr(registry, "_added", {group: {} for group in registry.GROUPS})
    run_python(page)


@pytest.mark.slow
def test_the_commands_run(users_files):
    listed = commands(only_checked=False)
    output = run_briefly(listed)
    fits = [command for command in listed if is_training(command) or command[0] == "resume"]
    assert len(re.findall(r"result: .* steps", output)) == len(fits)
    assert Path("predictions.csv").exists() and Path("report.html").exists()
    run_python("predicting.md")


@pytest.mark.slow
def test_the_commands_about_a_run_work_on_a_shorter_one():
    first = "train hydra.run.dir=RUN trainer.max_epochs=2 trainer.limit_train_batches=2"
    listed = [first, *map(" ".join, commands_of("runs.md"))]
    for long, short in (("1200", "1"), ("--rank 3", "--rank 0"), ("[[1190,1260]]", "[[4,4]]")):
        listed = [command.replace(long, short) for command in listed]
    listed[2] += " trainer.max_epochs=3"
    output = run(ROOT / "tests/programs/commands.py", json.dumps(list(map(str.split, listed))))
    assert "rank,batch,row,index" in output and "after 6 steps" in output
    assert all(Path(name).exists() for name in ("step.html", "suspects.csv", "suspects.html"))


@pytest.mark.slow
def test_the_tutorial_runs_from_its_data_to_its_predictions():
    run_python("tutorial.md")
    output = run_briefly(list(commands_of("tutorial.md")))
    for quoted in (
        "An epoch has 1,461 rows of 'no', and 139 of 'yes'.",
        "Leave it out with dataset.drop=customer.",
        "No findings",
        "1,600 train, 400 val; input 'features'; label 'label', 2 classes",
        "4 of 4 jobs done, best val/balanced_acc first.",
    ):
        assert quoted in PAGES["tutorial.md"] and quoted in output
    header, *rows = Path("predictions.csv").read_text().splitlines()
    assert header in PAGES["tutorial.md"] and len(rows) == 5


@pytest.mark.slow
@pytest.mark.parametrize("command", commands(only_checked=True), ids=" ".join)
def test_the_other_commands_pass_the_checks(command, users_files, monkeypatch):
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    composer, faults = Composer(), Faults()
    overrides = composer.accept([each for each in command[1:] if each != "-m"], faults)
    is_sweep = re.search(" -m |sweep=", " ".join(command))
    assert (plan_sweep if is_sweep else check_job)(composer, overrides, faults) and not faults


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = PATHS[page].parent / (target or page)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
