"""What `prepare` and `skip_first_batches` return for one of our loaders."""

import copy
from collections.abc import Callable, Iterator
from contextlib import closing
from types import SimpleNamespace
from typing import Any, Self

from datamod.aliases import Batch, State
from datamod.compat.accelerate import as_active_loader
from datamod.engine.hosts.accelerate.host import AccelerateHost
from datamod.engine.hosts.accelerate.processes import Processes
from datamod.errors import ConfigError
from datamod.indices import length_of


class PreparedLoader:
    """A proxy for a loader that adds the members of Accelerate's own loaders.

    `isinstance` sees the class of the loader inside.

    Attributes:
        processes: None for a loader that only skips batches, and was never prepared.
        finishes: functions that are applied to each batch in turn.
        first_epoch: the epoch that `set_epoch(0)` stands for.
    """

    use_stateful_dataloader = True  # so that save_state and load_state call our methods

    def __init__(
        self,
        host: AccelerateHost,
        processes: Processes | None = None,
        finishes: tuple[Callable[[Batch], Batch], ...] = (),
    ) -> None:
        self.host, self.processes, self.finishes = host, processes, finishes
        self.first_epoch = 0
        self._skip: int | None = None
        self._is_accelerate_prepared = processes is not None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.host.parts.loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "host":
            raise AttributeError(name)
        return getattr(self.host.parts.loader, name)

    def __reduce__(self) -> tuple[object, ...]:
        return PreparedLoader, (self.host,), vars(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return max(len(self.host.parts.loader) - (self._skip or 0), 0)

    def __iter__(self) -> Iterator[Batch]:
        if self.processes is None:
            yield from self.host.plain_batches(self._skip or 0)
            return
        self.host.take_over()  # a pipeline's training loaders share their host
        with as_active_loader(self), closing(self.host.batches(self._skip)) as batches:
            for batch in batches:
                for finish in self.finishes:
                    batch = finish(batch)
                yield batch

    @property
    def end_of_dataloader(self) -> bool:
        return self.host.step.is_last

    @property
    def remainder(self) -> int:
        """The number of rows in a short step, not counting padding, or 0 for a full one."""
        return self._real()[1] or 0

    @property
    def total_batch_size(self) -> int | None:
        size = self.host.parts.routing().spec.batch_size
        return size and size * (self.processes or Processes()).world_size

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        self.host.parts.loader.set_epoch(self.first_epoch + epoch)

    def state_dict(self) -> State:
        return self.host.save()

    def load_state_dict(self, state_dict: State) -> None:
        self.host.load(state_dict)

    def skipping(self, count: int) -> Self:
        """A view whose passes start that many batches into their epoch."""
        if count < 0:
            raise ConfigError(f"skip_first_batches was given {count}, which is negative.")
        view = copy.copy(self)
        vars(view).update(_skip=(self._skip or 0) + int(count))
        return view

    # compat/accelerate.py redirects Accelerate's functions to the methods below.
    def _datamod_handover(self) -> Self:
        return self

    def prepare(self, given: SimpleNamespace) -> Self:
        if self.processes is None:
            raise ConfigError("Prepare the loader first, and then call skip_first_batches.")
        return self

    def skip(self, given: SimpleNamespace) -> Self:
        return self.skipping(given.num_batches)

    def gather(self, given: SimpleNamespace) -> Batch:
        """`gather_for_metrics`, which leaves out the rows that only pad the last step."""
        assert self.processes is not None
        if obstacle := self._obstacle_to_gathering():
            raise ConfigError(f"gather_for_metrics cannot give each row once, because {obstacle}.")
        return self.processes.gather(
            given.self, given.input_data, given.use_gather_object, *self._real()
        )

    def _real(self) -> tuple[int, int | None]:
        """How many ranks have real rows in this step, and how many rows if the step is short."""
        routing, draws = self.host.parts.routing(), self.host.step.draws
        plan, ranks = routing.plan, (self.processes or Processes()).world_size
        if plan is not None and plan.presharded:
            return ranks, None
        size = routing.spec.batch_size if plan is None else plan.batch_size
        if size is None:
            return draws, None
        return ranks, draws if draws < size * ranks else None

    def _obstacle_to_gathering(self) -> str | None:
        routing = self.host.parts.routing()
        if self.processes and self.processes.sequence_parts > 1:
            return "with cp_size, a process may have only a part of a row.\nUse accelerator.gather"
        if (plan := routing.plan) is None:
            return None
        if routing.spec.skips:
            return "on_error=skip leaves the processes unequal batches.\nUse on_error=raise here"
        rows, drawn = length_of(self.dataset) or 0, length_of(plan.samplers[-1]) or 0
        if plan.presharded and drawn * plan.replicas > rows:
            return (
                f"the {type(plan.samplers[-1]).__name__} repeats rows to even out the processes."
                "\nRemove it: prepare shards the loader"
            )
        return None
