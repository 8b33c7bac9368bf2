"""Lightning's DDP strategy, on a process group that exists already, and without the DDP wrapper."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from cycletrain.distributed.cluster import Cluster

_Value = TypeVar("_Value")


class UnwrappedDDP(DDPStrategy):
    """The wrapper rejects a backward for one network, so the Updater averages the gradients itself."""

    def __init__(self, cluster: Cluster, device: torch.device) -> None:
        super().__init__(parallel_devices=[device], cluster_environment=_Formed(cluster))

    def setup_distributed(self) -> None:
        pass

    def configure_ddp(self) -> None:
        """Only the leader has read `init_from`."""
        assert self.lightning_module is not None
        for tensor in (*self.lightning_module.parameters(), *self.lightning_module.buffers()):
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, 0)
            tensor.detach().copy_(dense)

    def barrier(self, *_: Any, **__: Any) -> None:
        """The leader saves alone. Ranks wait for each other in `Cluster.together`."""

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Callbacks decide on scores, which the leader alone has. The loop passes its decision on."""
        return decision

    def broadcast(self, obj: _Value, src: int = 0) -> _Value:
        """Lightning would pickle a log folder's name, which no rank uses."""
        return obj


class _Formed(LightningEnvironment):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self._cluster = cluster

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return self._cluster.size

    def global_rank(self) -> int:
        return self._cluster.rank

    def local_rank(self) -> int:
        """Its place among the strategy's devices, which are just its own."""
        return 0

    def set_global_rank(self, rank: int) -> None:
        pass

    def teardown(self) -> None:
        pass
