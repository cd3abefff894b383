"""The machine, the sizes and the generated data of one run."""

import os
import warnings
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import torch

import datamod
from datamod.system.cpus import usable_cpus
from suite.workloads.generated import write_photos

ONE_SIZE = "dataset.size=256"  # only the images' middles, but `resident` needs one array
_IMPORTED_ONCE = (
    "datamod.pipeline.pipeline",
    "datamod.datasets.presets.image_folder",
    "torchvision",
)
_ENDLESS = 1 << 19  # rows in an epoch, so that none ends while it is timed


@dataclass(frozen=True)
class Setting:
    folder: Path
    is_smoke: bool
    cpus: list[int]

    @classmethod
    def create(cls, folder: Path, is_smoke: bool) -> Self:
        os.environ["DATAMOD_CACHE"] = str(folder / "cache")
        if is_smoke:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        warnings.filterwarnings("ignore", "This DataLoader will create")
        for name in _IMPORTED_ONCE:
            with suppress(ModuleNotFoundError):
                import_module(name)
        cpus = sorted(os.sched_getaffinity(0))[: 1 if is_smoke else usable_cpus()]
        setting = cls(folder, is_smoke, cpus)
        write_photos(setting.photos, setting.sized(1024, 16))
        # Links make the cache larger than any CPU's.
        for path in [] if is_smoke else list(setting.photos.glob("*/*.jpg")):
            for copy in range(3):
                os.link(path, path.with_stem(f"{path.stem}-{copy}"))
        return setting

    @property
    def device(self) -> str:
        return "cpu" if self.is_smoke else "cuda"

    @property
    def photos(self) -> Path:
        return self.folder / "photos"

    @property
    def side(self) -> int:
        return self.sized(224, 64)

    @property
    def epoch_rows(self) -> int:
        return self.sized(_ENDLESS, 64)

    def sized(self, real: Any, smoke: Any) -> Any:
        return smoke if self.is_smoke else real

    def photo_overrides(self) -> list[str]:
        folder = ["dataset=image_folder", f"dataset.path='{self.photos}'"]
        return [*folder, "transform=imagenet", f"transform.size={self.side}", "loader=gpu"]

    def photo_pipeline(self, *overrides: str) -> Any:
        draws = ["sampler=random", "sampler.replacement=true"]
        draws += [f"sampler.num_samples={self.epoch_rows}", "split.val=0"]
        config = datamod.compose([*self.photo_overrides(), *draws, *overrides])
        return datamod.DataPipeline.from_config(config)


def prepare(setting: Setting) -> dict[str, Any]:
    """Builds the caches of decoded images."""
    setting.photo_pipeline("dataset.cache=true").factory()
    setting.photo_pipeline("dataset.cache=true", ONE_SIZE).factory()
    return {}


def describe_machine() -> dict[str, Any]:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return {"torch": torch.__version__, "gpu": gpu, "cpus": usable_cpus()}
