"""The pretend device's CUDA graphs.

As on a GPU, a capture computes nothing, and a replay runs no Python. It repeats the recorded operations on
the recorded addresses, without keeping them alive.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tests.pretend.kernels import tensors_in
from tests.pretend.memory import Block, Pool


@dataclass
class Address:
    block: Block
    dtype: torch.dtype
    layout: tuple

    def tensor(self):
        return torch.empty(0, dtype=self.dtype).set_(self.block.bytes().untyped_storage(), *self.layout)


class Graph:
    def __init__(self, kernels):
        self._kernels, self._memory = kernels, kernels.memory
        self._operations, self._earlier, self._used = [], {}, set()
        self._program, self._alive = [], None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert self._kernels.graph is None, "Another capture is under way."
        self._kernels.captures += 1
        self._pool = pool or Pool()
        assert self._pool.graphs or not self._pool.blocks, "A pool cannot be used again once it has no graph."
        self._pool.graphs.add(self)
        self._kernels.graph, self._memory.pool = self, self._pool
        self._random = self._kernels.generator.get_state()

    def capture_end(self):
        """Shapes came from running the kernels, so all that they wrote is undone."""
        self._kernels.graph = self._memory.pool = None
        self._kernels.generator.set_state(self._random)
        self._later = len(self._pool.blocks)
        for block, content in self._earlier.items():
            if block.alive:
                block.bytes().copy_(content)
        for block in self._used - self._earlier.keys():
            block.spoil()
        self._earlier = {}

    def describe(self, values):
        """Of an operation's arguments, before it runs. A host scalar's value is built into the graph."""
        for tensor in tensors_in([values[0], list(values[1].values())]):
            if tensor.is_cuda and (block := self._memory.block(tensor)) not in self._used:
                self._earlier[block] = block.bytes().clone()
        return tree_map_only(
            Tensor, lambda each: self._address(each) if each.is_cuda else each.clone(), values
        )

    def note(self, op, args, kwargs, results):
        self._operations.append((op, args, kwargs, list(map(self._address, results))))

    def _address(self, tensor):
        block = self._memory.block(tensor)
        self._used.add(block)
        return Address(block, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))

    def replay(self):
        self._kernels.replays += 1
        # What was allocated later may lie where this graph keeps its temporaries.
        for block in self._pool.blocks[self._later :]:
            block.spoil()
        with torch.no_grad(), _disable_current_modes():
            alive = sum(block.alive for block in self._used)
            if alive != self._alive:
                self._program = tree_map_only(Address, Address.tensor, self._operations)
                self._alive = alive
            for op, args, kwargs, results in self._program:
                made = tensors_in([self._kernels.run(op, args, kwargs)])
                for recorded, new in zip(results, made, strict=True):
                    if recorded.data_ptr() != new.data_ptr():
                        recorded.copy_(new)
