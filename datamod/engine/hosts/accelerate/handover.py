"""Preparing a loader for Accelerate, and refusing the settings that cannot work."""

from functools import partial
from types import SimpleNamespace

import torch

from datamod.engine.hosts.accelerate.host import AccelerateHost
from datamod.engine.hosts.accelerate.parts import LoaderParts
from datamod.engine.hosts.accelerate.prepared import PreparedLoader
from datamod.engine.hosts.accelerate.processes import Processes
from datamod.errors import ConfigError, Faults, conflict
from datamod.indices import length_of
from datamod.randomness.seeding import draw_seed


class Handover:
    """Our versions of Accelerate's functions for one loader. `given` holds their arguments."""

    def __init__(self, parts: LoaderParts) -> None:
        self._parts, self._routing = parts, parts.routing()

    def skip(self, given: SimpleNamespace) -> PreparedLoader:
        """`skip_first_batches`, for a loader that was not prepared."""
        return PreparedLoader(AccelerateHost(self._parts)).skipping(given.num_batches)

    def prepare(self, given: SimpleNamespace) -> PreparedLoader:
        """`prepare_data_loader`. It shards a copy, because scripts go on using the original."""
        from accelerate import PartialState
        from accelerate.utils import send_to_device

        job, parts = PartialState(), self._parts
        if job.distributed_type in ("XLA", "MEGATRON_LM"):
            raise ConfigError(
                f"Under {job.distributed_type.value}, Accelerate needs loaders of its own.\n"
                "Use torch's DataLoader."
            )
        processes = Processes.of(
            job.process_index if given.process_index is None else given.process_index,
            given.num_processes or job.num_processes,
            given.torch_device_mesh,
        )
        Faults(
            [*self._rank_faults(processes), *self._option_faults(given, processes)]
        ).raise_if_any()
        is_split = given.split_batches and processes.world_size > 1
        loaded = parts.cursor.loaded and parts.loader.state_dict()
        asked = parts.cursor.upcoming() if parts.cursor.was_asked else None
        changed = parts.changed(
            batch_size=self._batch_size() // processes.world_size if is_split else None,
            seed=self._common_seed(given.data_seed, processes),
            rank=processes.rank,
            world_size=processes.world_size,
            in_blocks=True,
            equal_steps=None,  # `in_blocks` already gives the ranks equal steps
        )
        host = AccelerateHost(changed, parts.extras.seed is not None, given.use_stateful_dataloader)
        host.take_over()
        if loaded:
            host.load(loaded)
        if asked is not None:
            changed.loader.set_epoch(asked)
        move = partial(send_to_device, device=given.device, non_blocking=given.non_blocking)
        moves = given.put_on_device and given.device is not None
        return PreparedLoader(host, processes, (move,) if moves else ())

    def _batch_size(self) -> int:
        """The batch size, or 0 if the loader does not cut its rows into batches of one size."""
        plan = self._routing.plan
        return (self._routing.spec.batch_size if plan is None else plan.batch_size) or 0

    def _rank_faults(self, processes: Processes) -> list[str]:
        extras, plan = self._parts.extras, self._routing.plan
        place = f"Accelerate makes this process rank {processes.rank} of {processes.world_size}"
        if plan is not None and plan.presharded:
            own, part = (plan.seed_rank, plan.replicas), "the loader's sampler"
            way_out = "Remove that sampler: prepare shards the loader"
        elif extras.world_size is not None:
            own, part = (extras.rank or 0, extras.world_size), "the loader"
            way_out = "Remove rank and world_size: prepare sets them"
        elif plan is None and extras.equal_steps and processes.total > 1:
            clash = "equal_steps=True says that the stream shards itself, but prepare would too"
            return [conflict(clash, "Remove equal_steps, or do not prepare this loader")]
        else:
            return []
        if own == (processes.rank, processes.world_size):
            return []
        return [conflict(f"{part} is for rank {own[0]} of {own[1]}, but {place}", way_out)]

    def _option_faults(self, given: SimpleNamespace, processes: Processes) -> list[str]:
        plan, faults, ranks = self._routing.plan, [], processes.world_size
        if given.dispatch_batches and processes.total > 1:
            clash = "dispatch_batches=True reads in one process, but datamod's loader reads in all"
            faults.append(conflict(clash, "Remove dispatch_batches; streams are sharded without"))
        if ranks == 1:
            return faults
        if not given.even_batches:
            clash = "even_batches=False would leave the ranks at different steps"
            way_out = (
                "Remove it: batches of any size work, and gather_for_metrics drops the repeats"
            )
            faults.append(conflict(clash, way_out))
        size, is_presharded = self._batch_size(), plan is not None and plan.presharded
        if given.split_batches and (not size or size % ranks or is_presharded):
            clash = f"split_batches=True needs a batch_size that {ranks} ranks can share equally"
            way_out = "Remove split_batches, or use such a batch_size and no sampler that shards"
            faults.append(conflict(clash, way_out))
        return faults

    def _common_seed(self, data_seed: int | None, processes: Processes) -> int:
        """The seed for all processes: the loader's own seed, or else the seed of process 0.

        It raises if the processes' loaders differ.
        """
        from accelerate.utils import gather_object

        own, plan = self._parts.extras.seed, self._routing.plan
        seed = data_seed if own is None else own
        if seed is None:
            generator = None if plan is None else getattr(plan.samplers[-1], "generator", None)
            if not isinstance(generator, torch.Generator):
                generator = self._parts.loader.generator
            seed = draw_seed(generator)
        if processes.total == 1:
            return seed
        facts: dict[str, int | None] = {"batch_size": self._batch_size()}
        if plan is None or not plan.presharded:
            facts |= {"seed": own, "dataset length": length_of(self._routing.spec.dataset)}
        facts["sampler length"] = None if plan is None else length_of(plan.source)
        seeds, of_all = zip(*gather_object([(seed, facts)]))
        for name in facts:
            if len(set(values := [each.get(name) for each in of_all])) > 1:
                raise ConfigError(
                    f"The processes' loaders differ in their {name}: {values}. So rows would be "
                    "repeated or lost.\nBuild the same loader in all of them: prepare shards it."
                )
        return seed if own is not None else int(seeds[0])
