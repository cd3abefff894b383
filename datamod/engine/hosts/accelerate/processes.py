"""Mapping Accelerate's processes to data-parallel ranks, and gathering their results."""

from typing import TYPE_CHECKING, NamedTuple, Self

from datamod.aliases import Batch
from datamod.errors import ConfigError

if TYPE_CHECKING:
    from accelerate import Accelerator
    from torch.distributed.device_mesh import DeviceMesh


class Processes(NamedTuple):
    """The layout of Accelerate's processes.

    Adjacent processes that hold parts of one model or one sequence form one data-parallel rank.
    """

    own: int = 0  # this process
    total: int = 1
    tensor_parts: int = 1
    sequence_parts: int = 1

    @classmethod
    def of(cls, own: int, total: int, mesh: "DeviceMesh | None") -> Self:
        sizes = {} if mesh is None else dict(zip(mesh.mesh_dim_names or (), mesh.shape))
        if sizes.get("sp", 1) > 1:
            raise ConfigError(
                f"sp_size={sizes['sp']} has DeepSpeed deal the batches out again, so datamod could "
                "not resume them.\nUse cp_size, or torch's DataLoader."
            )
        return cls(own, total, sizes.get("tp", 1), sizes.get("cp", 1))

    @property
    def peers(self) -> int:
        """The number of processes that get the same batches: the last dimensions of the mesh."""
        return self.tensor_parts * self.sequence_parts

    @property
    def rank(self) -> int:
        return self.own // self.peers

    @property
    def world_size(self) -> int:
        return self.total // self.peers

    def gather(
        self,
        accelerator: "Accelerator",
        values: Batch,
        as_objects: bool,
        ranks: int,
        rows: int | None,
    ) -> Batch:
        """Concatenate the `values` of the first `ranks` ranks, and keep the first `rows`."""
        from accelerate.utils import gather_object, recursively_apply

        heard = slice(0, ranks * self.peers, self.peers)
        try:
            recursively_apply(lambda tensor: tensor, values, error_on_other_type=True)
        except TypeError:
            as_objects = True
        if as_objects:
            return gather_object(values if self.own in range(self.total)[heard] else [])[:rows]
        return recursively_apply(
            lambda tensor: tensor.unflatten(0, (self.total, -1))[heard].flatten(0, 1)[:rows],
            accelerator.gather(values),
        )
