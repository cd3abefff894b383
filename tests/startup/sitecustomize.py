"""Shortens the start and exit of each Python that the tests start with this folder on its path.

Importing torch and Lightning makes about a million objects that live to the end. Python's collector
would look through them again and again. So they are frozen as they come; later ones are not.
"""

import atexit
import gc
import sys
import time
from importlib import _bootstrap

LIBRARIES = {"torch", "torch._dynamo", "lightning", "sklearn", "transformers"}


def freeze_while_a_library_loads(phase, _):
    if phase == "stop" and not LIBRARIES.isdisjoint(_bootstrap._module_locks):
        gc.freeze()


gc.callbacks.append(freeze_while_a_library_loads)


@atexit.register
def thaw_for_triton():
    """Triton, which a CUDA build of torch imports, would list its frozen objects as leaks."""
    if "triton" in sys.modules:
        gc.unfreeze()


@atexit.register
def let_gloo_finish():
    """Gloo's threads need the GIL to free their last tensors, and abort a Python that is exiting.

    Destroying the group does not stop them while anything still refers to it.
    """
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        time.sleep(0.2)
