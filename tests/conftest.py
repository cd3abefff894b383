import gc
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("DATAMOD_EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
if sys.platform == "linux":  # many datasets here are lambdas, and Python 3.14 no longer forks
    multiprocessing.set_start_method("fork", force=True)
# No client may find a real account, or look for a cloud. Tests give the port of their own server.
os.environ |= {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "testsecret",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
}
os.environ.pop("AWS_ENDPOINT_URL_S3", None)
# These tests fork, use several ranks and expect the CPU's results, so "auto" must find no GPU.
# tests/test_on_a_gpu.py runs tests/gpu in a Python that sees it again.
os.environ.setdefault("DATAMOD_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Or a rank that torchrun restarts may read its peers' addresses from the attempt before.
os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
collect_ignore = ["gpu"]
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or it asks the network when it is imported
# Spawned workers and ranks find sitecustomize.py there.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))])
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spares Python's collector all that the test modules import, which lives to the end."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would list its objects as leaks


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATAMOD_CACHE", str(tmp_path / ".cache"))
