"""What the pretend device's allocator knows: every live block, and the pools of graphs."""

import weakref

import torch


class Pool:
    """While a graph uses it, it keeps all that it ever needed at once, and nothing else can use that."""

    WASTE = 1
    """What fragmentation makes of each byte."""

    def __init__(self):
        self.graphs = weakref.WeakSet()
        self.blocks = []
        self.live = self.reserved = 0

    @property
    def size(self):
        return self.reserved if self.graphs else self.live


class Block:
    def __init__(self, storage, pool, on_free):
        self.address, self.length, self.pool = storage.data_ptr(), storage.nbytes(), pool
        self.size = -(-self.length // 512) * 512 * (pool.WASTE if pool else 1)
        self.alive, self._stand_in = True, None
        self._watch = weakref.ref(storage, lambda _: on_free(self))

    def bytes(self):
        """As a host tensor that does not keep the block alive. A pool's block outlives its tensor."""
        if self.alive:
            storage = torch._C._construct_storage_from_data_pointer(
                self.address, torch.device("cpu"), self.length
            )
            return torch.empty(0, dtype=torch.uint8).set_(storage)
        if self.pool is None or not self.pool.graphs:
            raise RuntimeError(
                "CUDA error: an illegal memory access was encountered: a graph uses freed memory"
            )
        if self._stand_in is None:
            self._stand_in = torch.full((self.length,), 255, dtype=torch.uint8)
        return self._stand_in

    def spoil(self):
        """All ones is NaN in every float type."""
        if self.alive:
            self.bytes().fill_(255)


class Memory:
    """It counts whole tensors. Fragmentation and the workspaces of cuDNN are beyond it."""

    def __init__(self, capacity):
        self.capacity, self.peak = capacity, 0
        self.pool = None
        """The one that new blocks come from, during a capture."""
        self._blocks, self._pools, self._outside_pools = {}, set(), 0

    @property
    def used(self):
        return self._outside_pools + sum(pool.size for pool in self._pools)

    def block(self, tensor):
        """A tensor that has not been seen before is counted now."""
        storage = tensor.untyped_storage()
        key = storage._cdata
        block = self._blocks.get(key)
        if block is not None and block.alive:
            if (block.address, block.length) == (storage.data_ptr(), storage.nbytes()):
                return block
            self._free(block)  # It has been resized.
        block = self._blocks[key] = Block(storage, self.pool, self._free)
        self._count(block, block.size)
        if self.pool is not None:
            self._pools.add(self.pool)
            self.pool.blocks.append(block)
        used = max(self.used, self.used + self.pool.live - self.pool.reserved if self.pool else 0)
        if used > self.capacity:
            self._free(block)
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {block.size} bytes.")
        if self.pool is not None:
            self.pool.reserved = max(self.pool.reserved, self.pool.live)
        self.peak = max(self.peak, used)
        return block

    def _free(self, block):
        if block.alive:
            block.alive = False
            self._count(block, -block.size)

    def _count(self, block, size):
        if block.pool is None:
            self._outside_pools += size
        else:
            block.pool.live += size
