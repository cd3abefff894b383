"""The GPU's kernel, and what happens where it cannot be trusted. No test here needs a GPU."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from datamod import transforms as T
from datamod.transforms import batched
from tests.support import ROOT, run

IMAGES = torch.randint(256, (4, 3, 20, 20), generator=torch.Generator().manual_seed(0)).byte()
CROP = T.RandomResizedCrop(8)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="needs torch's CUDA build")
@pytest.mark.parametrize("way", ["interpret", "compile"])
def test_the_kernel_gives_torchs_pixels_and_compiles(way):
    run(ROOT / "tests/programs/one_kernel.py", way)


def transformed(*steps):
    torch.manual_seed(0)
    return T.Compose(list(steps))(IMAGES)


@pytest.fixture
def use_kernel(monkeypatch):
    """Takes the CPU for a GPU. A kernel is given torch's result to change, and returns its name."""

    def use(kernel):
        def render(edit, out):
            batched._render_with_torch(edit, out)
            calls.append(out)
            return kernel(out)

        calls, module = [], kernel and SimpleNamespace(render_in_one_kernel=render)
        monkeypatch.setitem(sys.modules, "datamod.transforms.one_kernel", module)
        monkeypatch.setattr(batched, "_runs_triton", lambda device: True)
        monkeypatch.setattr(batched, "_one_kernel", batched._OneKernel())
        return calls

    return use


def without_a_compiler(out):
    raise RuntimeError("Failed to find C compiler.")


def with_a_wrong_pixel(out):
    out[-1, -1, -1, -1] += 3 if out.dtype == torch.uint8 else 3 * 4 / 255


def with_nan(out):
    out[0] = torch.nan if out.is_floating_point() else 255 - out[0]


@pytest.mark.parametrize("steps", [[CROP], [CROP, T.Normalize(0.5, 0.25)]])
@pytest.mark.parametrize("kernel", [None, without_a_compiler, with_a_wrong_pixel, with_nan])
def test_torch_takes_over_for_good_from_a_kernel_that_is_missing_or_wrong(
    use_kernel, kernel, steps
):
    expected, calls = transformed(*steps), use_kernel(kernel)
    for _ in range(2):
        assert torch.equal(transformed(*steps), expected)
    assert len(calls) == (kernel is not None)


def test_each_compiled_kernel_is_checked_once(use_kernel):
    expected, kernels = transformed(CROP), iter([("a", 1), ("a", 64), ("b", 64)])

    def kernel(out):
        name, bits = next(kernels)
        out ^= bits
        return name

    use_kernel(kernel)
    for bits in (1, 64, 0):
        assert torch.equal(transformed(CROP), expected ^ bits)


def test_running_out_of_memory_is_not_held_against_the_kernel(use_kernel):
    def kernel(out):
        raise torch.OutOfMemoryError

    calls = use_kernel(kernel)
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            transformed(CROP)
    assert len(calls) == 2


@pytest.mark.parametrize("step", [T.RandomCrop(8), T.Resize(8), T.Normalize(0.5, 0.25)])
def test_what_torch_does_quickly_stays_with_torch(use_kernel, step):
    calls = use_kernel(without_a_compiler)
    transformed(step)
    assert not calls
