"""Runs the GPU's kernel in Triton's interpreter, or compiles it for an H100 without running it."""

import os
import sys
from functools import partial
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = str(int(sys.argv[1] == "interpret"))
os.environ["TRITON_CACHE_DIR"] = os.path.abspath("triton")

import torch
import triton
from triton.backends.compiler import GPUTarget

from datamod import transforms
from datamod.transforms import one_kernel
from datamod.transforms.batched import render_at_once
from datamod.transforms.edit import Edit
from datamod.transforms.steps import GreyToColour

torch.manual_seed(0)
FLIP, NORMALIZE = transforms.RandomHorizontalFlip(), transforms.Normalize([0.4, 0.5, 0.6], 0.25)
# The images' shape, the steps, and the levels by which rounding may differ.
CASES = [
    ((4, 3, 23, 31), [transforms.RandomResizedCrop([17, 19]), FLIP, NORMALIZE], 1),
    ((2, 3, 70, 45), [transforms.Resize([9, 11])], 1),
    ((3, 1, 6, 1), [transforms.Resize([13, 5]), GreyToColour(), NORMALIZE], 1),
    ((4, 3, 20, 20), [transforms.RandomCrop([7, 13]), FLIP], 0),
    ((4, 3, 7, 7), [FLIP, NORMALIZE], 0),
]


def edits():
    for shape, steps, levels in CASES:
        images = torch.randint(256, shape, dtype=torch.uint8)
        edit = transforms.Compose(steps).extend(Edit.of(images))
        yield edit, torch.empty(*edit.images.shape[:2], *edit.size, dtype=edit.dtype), levels


def interpret():
    for edit, out, levels in edits():
        expected = torch.empty_like(out)
        render_at_once(edit, expected)
        one_kernel.render_in_one_kernel(edit, out)
        level = 1 if edit.affine is None else 4 / 255
        torch.testing.assert_close(out, expected, rtol=0, atol=levels * level + 1e-5)
        assert ((out.float() - expected.float()).abs() > 1e-5).float().mean() < 0.1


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
    for edit, out, _ in list(edits())[1:3]:
        one_kernel.render_in_one_kernel(edit, out)
    assert [bool(each.asm["cubin"]) for each in compiled] == [True, True]


{"interpret": interpret, "compile": compile_only}[sys.argv[1]]()
