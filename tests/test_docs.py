import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from hydra.core.hydra_config import HydraConfig

from datamod.config import registry
from datamod.config.hydra.compose import Composer
from datamod.config.parse import keys_of
from datamod.config.schema.run import RootOptions
from datamod.errors import Faults
from datamod.sweeps.plan import check_job, plan_sweep
from tests import samples
from tests.support import ROOT, run

PAGES = {
    path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
# These need a network, or several processes; tests/sweeps and tests/test_ddp.py run their like.
ONLY_CHECKED = re.compile(r" -m |sweep=|devices=2|=fashion_mnist trainer|org/name|s3:|google-bert")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def commands(only_checked):
    found = []
    for page in sorted(PAGES):
        for line in "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines():
            line = line.rpartition("&& ")[2].replace("python train.py", "datamod train")
            if line.startswith("datamod ") and bool(ONLY_CHECKED.search(line)) == only_checked:
                found.append(shlex.split(line, comments=True)[1:])
    assert found
    return found


@pytest.fixture
def users_files(monkeypatch, tmp_path):
    """Whatever the commands name."""
    for name in ("mnist", "image_folder", "table", "text", "arrays", "huggingface"):
        samples.WRITERS[name]()
    copies = {"data": "idx", "photos": "images", "pets": "images", "saved_folder": "saved"}
    for name, source in copies.items():
        shutil.copytree(source, name)
    shutil.copy("arrays.npz", "data.npz")
    shutil.copy("table.csv", "new.csv")
    rows = Path("table.csv").read_text().partition("\n")[2]
    Path("penguins.csv").write_text(f"size,town,day,species,price\n{rows}")
    Path("flights.csv").write_text(f"size,town,time_hour,kind,arr_delay\n{rows}")
    Path("reviews.jsonl").write_text('{"text": "a b", "label": 0}\n{"text": "c", "label": 1}\n' * 9)
    Path("folder").mkdir()
    for names in (("features", "targets"), ("folder/embeddings", "folder/topic")):
        for name, array in zip(names, samples.pictures()):
            np.save(name, array)
    np.arange(1, 3000, dtype=np.uint16).tofile("train.bin")
    Path("my_data.py").write_text(
        "from datamod.datasets.digits import load_digits as MyDataset\ndef shards(urls): ...\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


# tests/test_plugin.py runs those of your-project.md, which need its YAML blocks.
@pytest.mark.parametrize(
    "page", sorted(page for page in PAGES if blocks(page, "python") and page != "your-project.md")
)
def test_the_python_examples_run(page):
    exec("\n".join(blocks(page, "python")), {})


def test_the_commands_run(users_files):
    short = ["trainer.limit_train_batches=2", "trainer.limit_val_batches=1"]
    listed = commands(only_checked=False)
    for command in listed:
        if command[0] == "train" and "--help" not in command:
            command += short + ["trainer.max_epochs=1"] * ("max_epochs" not in " ".join(command))
    listed.sort(key=lambda command: command[0] == "predict")
    output = run(ROOT / "tests/programs/commands.py", json.dumps(listed))
    assert len(re.findall(r"result: .* steps", output)) == sum(
        "trainer.limit_val_batches=1" in each for each in listed
    )
    assert Path("predictions.csv").exists() and Path("report.html").exists()


@pytest.mark.parametrize("command", commands(only_checked=True), ids=" ".join)
def test_the_other_commands_pass_the_checks(command, users_files, monkeypatch):
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    composer, faults = Composer(), Faults()
    overrides = composer.accept([each for each in command[1:] if each != "-m"], faults)
    is_sweep = re.search(" -m |sweep=", " ".join(command))
    assert (plan_sweep if is_sweep else check_job)(composer, overrides, faults) and not faults


@pytest.mark.parametrize("group", registry.DATA_GROUPS)
def test_the_config_reference_lists_the_schemas_options_and_keys(group):
    section = PAGES["config.md"].split(f"\n## {group}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|(.*?)\|", section, re.MULTILINE)
    listed = {
        name: set(re.findall(r"`(\w+)`", rows[0][1] if "the same" in keys else keys))
        for name, keys in rows
    }
    assert listed == {name: set(keys_of(kind)) for name, kind in registry.options_of(group).items()}
    assert list(listed) == list(registry.options_of(group))


def test_the_config_reference_lists_the_root_keys_with_their_defaults():
    section = PAGES["config.md"].split("\n## Root keys\n")[1].split("\n## ")[0]
    listed = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", section, re.MULTILINE))
    assert listed == {key: json.dumps(value) for key, value in vars(RootOptions()).items()}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = ROOT / ("." if page == "README.md" else "docs") / (target or page)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
