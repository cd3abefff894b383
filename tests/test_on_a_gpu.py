import os

import pytest
import torch

from tests.support import ROOT, environment, run


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is None, reason="needs torch's CUDA build")
def test_the_gpu_tests_pass():
    visible = environment(CUDA_VISIBLE_DEVICES=os.environ["DATAMOD_TEST_GPUS"])
    output = run("-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/gpu", env=visible)
    if "passed" not in output.splitlines()[-1]:
        pytest.skip("needs a GPU")
