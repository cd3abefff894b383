from pathlib import Path

import pytest

from datamod import DataPipeline
from datamod.cli.commands import train
from datamod.config.rules import check_run_config
from datamod.config.urls import require_no_typed_secrets
from datamod.errors import ConfigError
from tests import samples
from tests.servers import server  # noqa: F401

HOST = "http://127.0.0.1:9"
URL = f"{HOST}/a?pwd=hunter2"


@pytest.mark.parametrize(
    "url",
    [
        "s3://AKIA:hun/ter2@bucket/a.tar",
        "http://me:hunter2@127.0.0.1:9/a.tar",
        "http://hunter2@127.0.0.1:9/a.tar",
        f"{HOST}/a.tar?v=1&X-Amz-Signature=hunter2",
        f"{HOST}/a.tar?name=UTF-8''a&code=hunter2",
        URL,
    ],
)
def test_credentials_in_a_url_are_refused_without_being_shown(url):
    for path in (url, {"train": [url]}):
        with pytest.raises(ConfigError, match="environment variables") as refusal:
            DataPipeline({"name": "shards", "path": path})
        assert "ter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "keys",
    [
        {"dataset": URL},
        {"dataset": {"name": "table", "pth": [URL]}},
        {"dataset": {"parts": {"a": {"name": "table", "path": URL}}}},
        {"dataset": "digits", "split": {"name": "given", "path": URL}},
    ],
)
def test_no_refusal_quotes_a_secret(keys):
    with pytest.raises(ConfigError) as refusal:
        DataPipeline(**keys)
    assert "ter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "arguments",
    [
        [f'ckpt_path="{URL}"'],
        [f"ckpt_path={URL}"],  # which Hydra cannot parse
        [f'ckpt_path="{URL}"', "ckpt_path=null"],
        ["-m", f'model.pretrained=a,"{URL}"'],
        ["trainer.logger={_target_:a.B,uri:'http://me:hunter2@127.0.0.1:9'}"],
        ["trainer.logger={_target_:a.B,api_key:hunter2hunter2}"],
        ["model.token=hf_hunter2hunter2"],
        pytest.param([f'model.weights="{HOST}/a?sig=${{oc.env:SECRET}}"'], marks=pytest.mark.slow),
        ["hydra.job.env_set={AWS_SECRET_ACCESS_KEY:hunter2hunter2}"],
        ["http://me:hunter2@127.0.0.1:9/a"],
    ],
)
def test_a_run_with_a_secret_writes_nothing(arguments, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    with pytest.raises(ConfigError, match="credentials") as refusal:
        train.main(arguments)
    assert "ter2" not in str(refusal.value) and not list(Path().iterdir())


def test_a_secret_from_a_file_is_named_by_its_key():
    config = {"model": {"stages": [{"weights": URL}]}}
    with pytest.raises(ConfigError, match=r"^model\.stages\.weights is given with credentials"):
        check_run_config(config)


def test_what_holds_no_secret_passes():
    arguments = [
        f"""dataset.path=["{HOST}/a?sig=$A","http://$ME:$WORD@127.0.0.1:9/b?country_code=US"]""",
        "hydra.sweeper.storage=postgresql://me:${oc.env:WORD}@127.0.0.1:9/runs",
        "dataset.path=abfs://container@account/a.csv",
        "model.pad_token=<|reserved_token|>",
        "model.token=cls",
        f"dataset.path={HOST}/a.csv?code=US&session=2024&author=Austen&keyword=marriage",
        "dataset.fields={token:features}",
    ]
    require_no_typed_secrets(arguments)


def test_a_split_at_a_url_takes_its_secret_from_the_environment(server, monkeypatch):  # noqa: F811
    samples.table()
    Path("val.txt").write_text("1\n3\n")
    monkeypatch.setenv("WORD", "hunter2")
    split = {"name": "given", "val": server.url("http", "val.txt?pwd=$WORD")}
    data = DataPipeline({"name": "table", "path": "table.csv"}, split=split)
    assert list(data.indices("val")) == [1, 3]
    assert all(path.endswith("?pwd=hunter2") for _, path, _ in server.requests)
