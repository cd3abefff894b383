import pytest

from tests.datasets.shards.support import data_bytes, write
from tests.inspection.support import inspect_config
from tests.servers import server  # noqa: F401


def forecast(block, *overrides, world_size):
    keys = "dataset=shards dataset.path=s3://data dataset.cache_limit=150kB"
    overrides += (f"dataset.block_size={block}",)
    report = inspect_config(*keys.split(), *overrides, world_size=world_size)
    return report.to_dict()["fetching"], {remark.code for remark in report.remarks}


@pytest.mark.slow
@pytest.mark.usefixtures("server")
def test_the_forecast_tells_good_orders_from_bad_ones():
    write("jsonl", (500,) * 4, size=100)
    good, remarks = forecast(500, "split.val=0.25", world_size=4)
    assert good["mixing"][0]["stray"] < 2 and "poorly_mixed" not in remarks
    assert good["traffic"]["train"]["bytes"] == pytest.approx(data_bytes(), rel=0.02)
    assert good["traffic"]["train, each rank alone"]["bytes"] < 1.3 * data_bytes()
    assert "scattered_validation" in remarks and "shared_blocks" not in remarks
    narrow = "split.val=0", "sampler=blocks", "sampler.lanes=3", "sampler.window=1"
    bad, remarks = forecast("15kB", *narrow, world_size=2)
    assert bad["mixing"][0]["stray"] > 3 and {"poorly_mixed", "shared_blocks"} <= remarks
