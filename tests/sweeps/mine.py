"""A user's own module. The tests copy it to the folder that a sweep is started from."""

import json
import multiprocessing
import os
import signal
import time
from pathlib import Path

import lightning
import psutil
from hydra.core.hydra_config import HydraConfig


class Witness(lightning.Callback):
    """Notes what each rank of each job sees, and meets the fate that it is given."""

    def __init__(self, fate=None, fates=None):
        self.fate, self.batches = fate, []
        if fates:
            self.fate = fates.get(f"job{HydraConfig.get().job.num}")

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append([part.flatten().tolist() for part in batch])
        seen = {
            "batches": self.batches,
            "lr": module.lr,
            "workers": trainer.train_dataloader.num_workers,
            "started": len(multiprocessing.active_children()),
            "pids": [os.getpid(), *(each.pid for each in psutil.Process().children(True))],
        }
        folder = Path(HydraConfig.get().runtime.output_dir)
        (folder / f"seen{trainer.global_rank}.json").write_text(json.dumps(seen))
        if self.fate == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fate == f"raise{trainer.global_rank}":
            raise RuntimeError("[bold]no luck")
        if self.fate == "wait":
            Path(f"waiting{trainer.global_rank}").touch()
            time.sleep(200)

    def on_validation_epoch_end(self, trainer, module):
        module.log("luck", float("nan") if self.fate == "diverge" else module.lr, sync_dist=True)
