"""The command, the terminal's tables and the page."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from markupsafe import Markup
from PIL import Image

from datamod import transforms
from datamod.cli.commands.inspect import main
from datamod.errors import ConfigError
from datamod.inspection.findings import override
from datamod.sources import ArrayDataset
from tests import samples
from tests.inspection.support import arrays, inspect
from tests.support import ROOT

MARKUP = "\"'><img src=x onerror=document.title=1><b id=planted>[red]&amp;"
SCRIPT = "</td></title></svg><script>document.title=1</script>[/bold]"
LOUD = ["dataset=custom", "dataset.source._target_=tests.inspection.support.Loud"]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


class Document(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def marked_images():
    for row, image in enumerate(samples.pictures()[0][:20]):
        (folder := Path(MARKUP, [MARKUP, "plain"][row % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"<i>{row}.png")
    return inspect({"name": "image_folder", "path": MARKUP})


def marked_texts():
    rows = [
        (f"{SCRIPT} {n} " + "x " * n, [MARKUP, "\x1b[2J\u202e"][n % 2], SCRIPT) for n in range(30)
    ]
    lines = (json.dumps(dict(zip([SCRIPT, "label", MARKUP], row))) for row in rows)
    Path("t.jsonl").write_text("\n".join(lines))
    return inspect({"name": "text", "path": "t.jsonl", "text": SCRIPT}, group=MARKUP)


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM or os.name == "nt", reason="needs chromium, and such file names")
@pytest.mark.parametrize(
    ("make", "shown"),
    [(marked_images, f"{MARKUP}/<i>"), (marked_texts, SCRIPT)],
    ids=["images", "texts"],
)
def test_markup_stays_text_in_a_browser(make, shown):
    # Without its policy, so that it is the escaping that is tested.
    html = re.sub("<meta http-equiv[^>]*>", "", make().to_html())
    (page := Path("page.html").resolve()).write_text(html, "utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [
        CHROMIUM,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={page}.profile",
    ]
    dumped = subprocess.run([*command, page.as_uri()], capture_output=True, check=True, timeout=120)
    document = Document(dumped.stdout.decode())
    assert "<title>datamod inspect</title>" in dumped.stdout.decode()
    assert MARKUP in document.texts and any(text.startswith(shown) for text in document.texts)
    assert not {tag for tag, _ in document.tags} & {"script", "b", "i", "link"}
    for _, attributes in document.tags:
        assert not attributes.keys() & {"id", "onerror", "href"}
        assert attributes.get("src", "data:image/png").startswith("data:image/png")


def test_markup_and_escape_codes_stay_text_in_a_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    text = str(marked_texts())
    assert MARKUP in text and SCRIPT in text and r"\x1b[2J\u202e" in text
    assert "\x1b" not in text and "\u202e" not in text


def test_markup_and_control_codes_stay_text_in_the_page():
    html = marked_texts().to_html()
    document = Document(html)
    assert MARKUP in document.texts and r"\x1b[2J\u202e" in document.texts
    assert "\x1b" not in html and "\u202e" not in html
    assert not {tag for tag, _ in document.tags} & {"script", "b", "img"}


def test_text_that_claims_to_be_safe_markup_stays_text():
    rows = [{"x": np.float32([row]), "note": Markup(SCRIPT)} for row in range(20)]
    document = Document(inspect(rows).to_html())
    assert SCRIPT in document.texts and "script" not in {tag for tag, _ in document.tags}


def test_the_page_brings_its_style_and_forbids_all_else():
    html = inspect(arrays()).to_html()
    policies = [each["content"] for _, each in Document(html).tags if "http-equiv" in each]
    assert policies == ["default-src 'none'; img-src data:; style-src 'unsafe-inline'"]
    assert html.startswith("<!doctype html>") and ".row > div {" in html


def test_an_override_in_a_way_out_can_be_pasted():
    assert override("split.by", "user_id") == "split.by=user_id"
    assert override("split.by", "a $(b), c") == "'split.by=\"a $(b), c\"'"


def test_a_notebook_gets_the_page_in_a_closed_frame():
    report = inspect(arrays())
    ((tag, attributes),) = Document(report._repr_html_()).tags
    assert (tag, attributes["sandbox"], attributes["srcdoc"]) == ("iframe", "", report.to_html())


def test_pictures_are_augmented_and_no_longer_normalised():
    images = np.random.default_rng(0).integers(0, 256, (30, 3, 8, 12), np.uint8)
    scale = transforms.Normalize([0.4, 0.5, 0.6], [0.1, 0.2, 0.3])
    steps = {"train": [transforms.RandomHorizontalFlip(1), scale], "eval": scale}
    html = inspect(ArrayDataset(image=images), transform=steps).to_html()
    shown = re.findall(r'base64,([^"]+)"><figcaption><div title="row (\d+)"', html)
    assert len(shown) == 24
    for png, row in shown:
        pixels = np.array(Image.open(io.BytesIO(base64.b64decode(png))))
        assert (pixels == images[int(row)].transpose(1, 2, 0)[:, ::-1]).all()


def test_json_is_alone_on_stdout(capfd):
    main([*LOUD, "--json", "--html", "out/page.html", "--strict", "--world-size", "2"])
    out, err = capfd.readouterr()
    assert json.loads(out, parse_constant=pytest.fail)["ranks"]["world_size"] == 2
    assert "building" in err and "from a library" in err
    assert os.listdir("out") == ["page.html"] and "<svg" in Path("out/page.html").read_text("utf-8")


@pytest.mark.slow
def test_only_strict_fails_on_a_finding(capfd):
    main([*LOUD, "dataset.source.copies=2"])
    assert "identical_samples" in capfd.readouterr().out
    with pytest.raises(SystemExit) as ended:
        main([*LOUD, "--strict", "dataset.source.copies=2"])
    assert ended.value.code == 3


def test_options_come_from_the_config_dir(capfd):
    Path("mine/split").mkdir(parents=True)
    Path("mine/split/half.yaml").write_text("defaults: [holdout, _self_]\nval: 0.5\n")
    main([*LOUD, "split=half", "--config-dir", "mine", "--json"])
    assert json.loads(capfd.readouterr().out)["splits"]["val"]["rows"] == 100


@pytest.mark.parametrize("arguments", ["--world-size 0", "--html .", "--config-dir none", "a=1"])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ConfigError, match=arguments.split()[0]):
        main(arguments.split())


@pytest.mark.slow
@pytest.mark.parametrize(("argument", "status"), [("--help", 0), ("sampler=wieghted", 2)])
def test_help_and_config_errors_do_not_import_torch(argument, status):
    command = [sys.executable, "-X", "importtime", "-m", "datamod", "inspect", argument]
    ended = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert ended.returncode == status and not re.search(r"\| +torch$", ended.stderr, re.MULTILINE)
