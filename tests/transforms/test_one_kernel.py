from importlib.util import find_spec

import pytest

from tests.support import ROOT, run


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="needs torch's CUDA build")
@pytest.mark.parametrize("way", ["interpret", "compile"])
def test_the_kernel_gives_torchs_pixels_and_compiles(way):
    run(ROOT / "tests/programs/one_kernel.py", way)
