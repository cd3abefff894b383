from pathlib import Path

from datamod import DataPipeline
from tests import samples


def test_a_file_that_is_read_as_shards_and_as_a_download_is_on_one_side(server):
    Path("bucket").mkdir()
    for name in "ab":
        rows = ({"x": n / 7 + ord(name), "label": "xy"[n % 2]} for n in range(40))
        samples.write_jsonl(f"bucket/{name}.jsonl", rows)
    parts = {
        "far": {"name": "shards", "path": server.url("http", "bucket/b.jsonl")},
        "copied": {"name": "table", "path": server.url("http", "bucket/{a,b}.jsonl")},
    }
    val = DataPipeline({"parts": parts}).indices("val")
    assert val[val < 40].tolist() == (val[val >= 80] - 80).tolist() != []
