"""`TrainerMixin`, which makes transformers' Trainer read its data with datamod's loaders."""

import inspect
import io
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from datamod.aliases import Batch, State
from datamod.collate import Packed, Padded
from datamod.compat import accelerate
from datamod.config.info import Info
from datamod.engine.hosts.accelerate.prepared import PreparedLoader
from datamod.engine.hosts.accelerate.processes import Processes
from datamod.engine.loader import DataLoader
from datamod.epoch.position import Bookmark
from datamod.errors import ConfigError, StateError, conflict, import_extra
from datamod.indices import length_of
from datamod.integrations import trl
from datamod.integrations.packed_models import require_samples_apart
from datamod.integrations.trainer_arguments import (
    check_data_arguments,
    positional_names,
    take_batch_sizes,
)
from datamod.pipeline.pipeline import STATE_VERSION, DataPipeline
from datamod.state_codec import require_version
from datamod.system.atomic_write import write_atomically

__all__ = ["TrainerMixin"]

STATE_FILE = "datamod_state.pt"
_FROM_PIPELINE = ("data_collator", "train_dataset")
_TrainerBase: Any = object  # whichever Trainer follows the mixin among the bases


class TrainerMixin(accelerate.ChoosesTrainersPlace, _TrainerBase):
    """A mixin that makes transformers' Trainer, or TRL's SFTTrainer or DPOTrainer, use our loaders.

    Put it first, as in `class MyTrainer(TrainerMixin, transformers.Trainer)`. It takes its base's
    arguments, and each checkpoint also holds the loader's position.

    Args:
        pipeline: gives the training and validation data, in place of `train_dataset`,
            `eval_dataset` and `data_collator`. `evaluate` and `predict` then take a split's name.
    """

    def __init__(self, *given: Any, pipeline: DataPipeline | None = None, **keys: Any) -> None:
        self.pipeline = pipeline
        self._resumed: State | None = None
        self._training_loader: PreparedLoader | None = None
        self._split_loaders: dict[str, PreparedLoader] = {}
        self._keeps_samples_apart = False  # True once a packed batch has been checked
        self._finishes: tuple[
            Callable[[Batch], Batch], ...
        ] = ()  # conversions of a pipeline's batches that the base Trainer needs
        if pipeline is None:
            super().__init__(*given, **keys)
        else:
            bases = type(self).__mro__
            names = positional_names(bases[bases.index(TrainerMixin) + 1 :])[: len(given)]
            self._init_with(pipeline, **dict(zip(names, given, strict=True)), **keys)

    def _init_with(self, pipeline: DataPipeline, /, **keys: Any) -> None:
        if any(keys.get(name) is not None for name in _FROM_PIPELINE):
            clash = "pipeline gives the training data and the collate"
            raise ConfigError(conflict(clash, f"Remove {' and '.join(_FROM_PIPELINE)}"))
        if keys.get("formatting_func"):
            raise ConfigError(conflict("pipeline writes the texts", "Remove formatting_func"))
        base = trl.trl_base(self)
        keys["args"] = args = keys.get("args") or _default_arguments(base)
        check_data_arguments(pipeline, args, is_trl=base is not None)
        self._sets_batch_size = not take_batch_sizes(pipeline, args)
        ours = {"train_dataset": pipeline.factory().view("train")}
        wish = keys.get("eval_dataset")
        if wish is None and pipeline.has("val"):
            wish = {name: f"val/{name}" for name in pipeline.sets("val")} or "val"
        if all(isinstance(v, str) for v in (wish.values() if isinstance(wish, dict) else [wish])):
            ours["eval_dataset"] = wish
        if base is None:
            super().__init__(**keys | ours)
            has_own_loss = type(self).compute_loss is not _transformers().Trainer.compute_loss
            taken = inspect.signature(self.model.forward).parameters
            if not has_own_loss and "rejected_labels" not in taken:
                pipeline.info.refuse_pairs(type(self.model).__name__)
            return
        trl.require_suitable(base, pipeline)
        with trl.stand_in(base, pipeline) as dataset:
            super().__init__(**keys | dict.fromkeys(ours, dataset))
        for name, value in ours.items():
            setattr(self, name, value)
        batches = trl.TrlBatches(pipeline, self.args)
        self._finishes = (batches.dpo_batch if base == trl.DPO else batches.sft_batch,)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *more: object, **keys: object
    ) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = _transformers().trainer_utils.get_last_checkpoint(self.args.output_dir)
        self._resumed = self._read_state(Path(folder)) if folder else None
        self._own_place = None
        if self._resumed is not None and self.pipeline and self.pipeline.load_fitted(self._resumed):
            self.train_dataset, self._split_loaders = self.pipeline.factory().view("train"), {}
        return super().train(resume_from_checkpoint, *more, **keys)

    def save_model(self, output_dir: str | None = None, *more: object, **keys: object) -> None:
        """Also saves the loader's state. Trainer calls this first when it saves a checkpoint."""
        super().save_model(output_dir, *more, **keys)
        if self._training_loader is None or not self.args.should_save:
            return
        saved = self.pipeline.state_dict() if self.pipeline else {"version": STATE_VERSION}
        saved |= {"train": self._training_loader.state_dict(), "step": self.state.global_step}
        if self._own_place is not None:
            saved["restarted"] = True
        torch.save(saved, content := io.BytesIO())
        write_atomically(Path(output_dir or self.args.output_dir, STATE_FILE), content.getvalue())

    def get_train_dataloader(self) -> PreparedLoader:
        if self.pipeline is None:
            with self._building(training=True):
                loader = super().get_train_dataloader()
        else:
            loader = self._prepared(self.pipeline, self._pipelines_loader(self.pipeline))
        if type(loader) is not PreparedLoader:
            raise ConfigError(
                f"{type(self).__name__} has a base that builds its own training loader, so datamod "
                "cannot resume it.\nRemove TrainerMixin, or give it a pipeline."
            )
        loader.host.expects_state, self._training_loader = True, loader
        if self._resumed is not None and not self.args.ignore_data_skip:
            self._resume(loader, self._resumed)
        return loader

    def get_resumed_dataloader(
        self, dataloader: Iterable[Batch], num_batches: int
    ) -> Iterable[Batch]:
        if dataloader is not self._training_loader:
            return super().get_resumed_dataloader(dataloader, num_batches)
        if self._resumed is None:
            raise StateError(
                f"The checkpoint is {num_batches} batches into an epoch and has no {STATE_FILE}, "
                "so it was trained in another order, and rows would be repeated or lost.\nSet "
                "ignore_data_skip=True to start that epoch anew."
            )
        return dataloader

    def get_eval_dataloader(self, eval_dataset: object = None) -> Iterable[Batch]:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(chosen, str) and isinstance(self.eval_dataset, dict):
            chosen = self.eval_dataset.get(chosen, chosen)
        if self.pipeline is not None and isinstance(chosen, str):
            return self._split_loader(self.pipeline, chosen)
        with self._building(training=False):
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: object) -> Iterable[Batch]:
        if self.pipeline is not None and isinstance(test_dataset, str):
            return self._split_loader(self.pipeline, test_dataset)
        with self._building(training=False):
            return super().get_test_dataloader(test_dataset)

    def training_step(
        self, model: torch.nn.Module, inputs: Batch, *more: object, **keys: object
    ) -> torch.Tensor:
        self._try_on_first_packs(model, inputs)
        return super().training_step(model, inputs, *more, **keys)

    def prediction_step(
        self, model: torch.nn.Module, inputs: Batch, *more: object, **keys: object
    ) -> tuple[Batch, ...]:
        self._try_on_first_packs(model, inputs)
        return super().prediction_step(model, inputs, *more, **keys)

    def _try_on_first_packs(self, model: torch.nn.Module, inputs: Batch) -> None:
        """Checks that the model keeps packed samples apart. Sharded models cannot run sooner."""
        if self.pipeline and not self._keeps_samples_apart and "cu_seq_lens_q" in inputs:
            whole = model.module if isinstance(model, torch.nn.DataParallel) else model
            name, positions = type(self.model).__name__, inputs.get("position_ids")
            require_samples_apart(whole, self.args.device, name, positions)
            self._keeps_samples_apart = True

    def _building(self, training: bool) -> AbstractContextManager[None]:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return accelerate.trainer_building_with(_trainers_loader, seed=seed, training=training)

    def _place(self) -> dict[str, Any]:
        host, mesh = self.accelerator, accelerate.device_mesh(self.accelerator)
        processes = Processes.of(host.process_index, host.num_processes, mesh)
        return {"rank": processes.rank, "world_size": processes.world_size, "device": host.device}

    def _pipelines_loader(self, pipeline: DataPipeline) -> DataLoader[Batch]:
        if not self._sets_batch_size:
            return pipeline.loader("train", **self._place())
        pipeline.batch_size = accelerate.train_batch_size(self)
        try:
            return pipeline.loader("train", **self._place())
        finally:
            # Unset it, or another Trainer would take it for the user's setting.
            pipeline.settings.loader.batch_size = None

    def _prepared(self, pipeline: DataPipeline, loader: DataLoader[Batch]) -> PreparedLoader:
        prepared = self.accelerator.prepare(loader)
        prepared.finishes += (partial(_model_arguments, info=pipeline.info), *self._finishes)
        return prepared

    def _split_loader(self, pipeline: DataPipeline, split: str) -> PreparedLoader:
        """Returns a split's loader, without a batch sampler: Trainer assumes one batch size."""
        if split not in self._split_loaders:
            if split == "train" or not pipeline.has(split):
                raise ConfigError(
                    f"The {split} split has no rows to evaluate.\nUse val, test or predict, and "
                    "hold rows out with split.val or split.test."
                )
            batching = {"batch_size": self.args.eval_batch_size, "batch_sampler": None}
            loader = pipeline.factory(split).loader(split, **self._place(), **batching)
            self._split_loaders[split] = self._prepared(pipeline, loader)
        return self._split_loaders[split]

    def _read_state(self, folder: Path) -> State | None:
        if (folder / STATE_FILE).exists():
            saved: State = torch.load(folder / STATE_FILE, weights_only=True)
            require_version(saved, STATE_VERSION, "Trainer's loader")
            return saved
        return None

    def _resume(self, loader: PreparedLoader, saved: State) -> None:
        """Restores the loader, and checks that Trainer's count of steps leads to its position."""
        if self.pipeline and (record := self.pipeline.factory().data.record) is not None:
            record.require_training_data()
        loader.load_state_dict(saved["train"])
        mark: Bookmark | None = loader.host.parts.cursor.loaded
        assert mark is not None
        length, together = length_of(loader), self.args.gradient_accumulation_steps
        is_over = mark.over or (length is not None and mark.step >= length)
        ours = (mark.epoch + 1, 0) if is_over else (mark.epoch, mark.step)
        if length is None:  # Trainer takes a resumed stream to be in its first epoch
            loader.first_epoch = ours[0]
            return
        if saved.get("restarted") or loader.host.parts.cursor.is_outdated(saved["train"]):
            self._own_place = ours  # an epoch was restarted, so Trainer's step count is overridden
            return
        epoch, steps = divmod(saved["step"], max(math.ceil(length / together), 1))
        if ours != (epoch, steps * together):
            raise StateError(
                f"The checkpoint is {ours[1]} batches into epoch {ours[0]}, but Trainer would go "
                f"on {steps * together} batches into epoch {epoch}, so rows would be repeated or "
                "lost.\nKeep the product of the batch size, gradient_accumulation_steps and the "
                "number of processes, or set ignore_data_skip=True to start an epoch anew."
            )


def _transformers() -> ModuleType:
    return import_extra("transformers", "TrainerMixin")


def _trainers_loader(dataset: Any, **arguments: Any) -> DataLoader[Batch]:
    if hasattr(batching := arguments.get("batch_sampler"), "dp_size"):
        batching.num_replicas = batching.dp_size  # type: ignore[union-attr]  # it shards itself
    return DataLoader(dataset, **arguments)


def _default_arguments(trl_base: str | None) -> Any:
    if trl_base is None:
        return _transformers().TrainingArguments("tmp_trainer")
    return getattr(import_module("trl"), trl_base.replace("Trainer", "Config"))("tmp_trainer")


def _model_arguments(batch: Batch, info: Info) -> dict[str, Batch]:
    """Returns a pipeline's batch with the names and the layout that transformers' models take."""
    if not isinstance(batch, Mapping) or any(isinstance(v, Packed) for v in batch.values()):
        raise ConfigError(
            "Trainer needs batches that are dicts of tensors.\nLet the samples be dicts of the "
            "model's arguments, and use dataset.pack in place of collate=pack."
        )
    if info.has_pairs:  # preference pairs: neither answer alone is the model's input
        return dict(batch)
    arguments = {name: v.values if isinstance(v, Padded) else v for name, v in batch.items()}
    if "labels" not in arguments and info.label in arguments:
        arguments["labels"] = arguments.pop(info.label)
    name = "input_ids"
    if info.kind in ("text", "windows") and info.input in arguments and name not in arguments:
        name = str(info.input)
        ids = arguments["input_ids"] = arguments.pop(name).long()
        if info.kind == "windows":  # their label is shifted already
            arguments |= {"labels": ids, "shift_labels": arguments["labels"].long()}
        elif info.pad_id is not None:
            arguments["attention_mask"] = (ids != info.pad_id).long()
    if isinstance(padded := batch.get(name), Padded) and padded.mask is not None:
        arguments["attention_mask"] = padded.mask.long()
    return arguments
