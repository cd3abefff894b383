"""Runs the GPU's kernel in Triton's interpreter, or compiles it for an H100 without running it."""

import os
import sys
from functools import partial
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = str(int(sys.argv[1] == "interpret"))
os.environ["TRITON_CACHE_DIR"] = os.path.abspath("triton")

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from datamod import transforms
from datamod.transforms import batched, one_kernel
from datamod.transforms.edit import Edit
from datamod.transforms.steps import GreyToColour

torch.manual_seed(0)
FLIP, NORMALIZE = transforms.RandomHorizontalFlip(), transforms.Normalize([0.4, 0.5, 0.6], 0.25)


def edits(count):
    """Crops that shrink and enlarge, of grey and colour images in several memory layouts."""
    rng = np.random.default_rng(0)
    for number in range(count):
        channels, (height, width) = (1, 3, 3)[number % 3], rng.integers(4, 48, 2).tolist()
        images = torch.randint(256, (3, channels, height, width + 2), dtype=torch.uint8)[..., 2:]
        if number % 4 == 1:
            images = images.contiguous(memory_format=torch.channels_last)
        size = [1, 1] if number == 2 else rng.integers(1, 24, 2).tolist()
        steps = [transforms.RandomResizedCrop(size), FLIP, GreyToColour(), NORMALIZE]
        edit = transforms.Compose(steps[: 1 + number % 4]).extend(Edit.of(images))
        yield edit, torch.empty(*edit.images.shape[:2], *edit.size, dtype=edit.dtype)


def interpret():
    differing = []
    for edit, out in edits(16):
        expected = torch.empty_like(out)
        batched._runs_triton = lambda device: False
        batched.render_at_once(edit, expected)
        batched._runs_triton = lambda device: True
        assert batched._OneKernel().rendered(edit, out)
        level = 1 if edit.affine is None else 4 / 255
        torch.testing.assert_close(out, expected, rtol=0, atol=level + 1e-5)
        differing.append((out.float() - expected.float()).abs().flatten() > 1e-5)
    assert torch.cat(differing).float().mean() < 0.02


def compile_only():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    kernel, compiled = one_kernel._render, []

    class Compiler:
        def __getitem__(self, grid):
            warm_up = partial(kernel.warmup, grid=grid)
            return lambda *arguments: compiled.append(warm_up(*arguments))

    one_kernel._render = Compiler()
    for edit, out in edits(4):
        one_kernel.render_in_one_kernel(edit, out)
    assert [bool(each.asm["cubin"]) for each in compiled] == [True] * 4
    assert len(set(compiled)) == 4  # as `_OneKernel` tells them apart


{"interpret": interpret, "compile": compile_only}[sys.argv[1]]()
