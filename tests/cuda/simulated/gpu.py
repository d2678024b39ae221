"""The simulated card: its memory, its one queue of work, and graph capture.

Fresh memory is poisoned. Capture runs nothing and freezes addresses, and a replay fails if any memory that the record
uses has since been freed or lent to someone else.
"""

import bisect
import mmap
import weakref
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from rustingbrain.backends.cuda.device import Card

POISON = 0xFF
"""NaN as a float of any width, and -1 as an index."""

MAP_NORESERVE = 0x4000

CARDS = {
    75: Card("Simulated T4", 75, 1, 64 << 10, 15 << 30),
    80: Card("Simulated A100", 80, 1, 163 << 10, 40 << 30),
    86: Card("Simulated RTX 3090", 86, 1, 99 << 10, 24 << 30),
    89: Card("Simulated RTX 4090", 89, 1, 99 << 10, 24 << 30),
    90: Card("Simulated H100", 90, 1, 227 << 10, 80 << 30),
    120: Card("Simulated RTX 5090", 120, 1, 99 << 10, 32 << 30),
}
"""With one multiprocessor, even a small case makes a kernel's programs loop."""

INDEX = 1
"""Arrays belong on the second of two cards, so that code which forgets to select its device fails."""


class Fault(BaseException):
    """What would corrupt memory or results on a card. Not an Exception, so that no fallback can swallow it."""


class Memory:
    """What cudaMalloc returns."""

    def __init__(self, gpu, size):
        if gpu.allocated + size > gpu.card.memory_bytes:
            raise MemoryError
        self.gpu, self.size = gpu, size
        gpu.allocated += size
        # Mapped pages cost nothing until they are touched, so a sparse card can hold arrays of many gigabytes.
        if gpu.sparse:
            self.bytes = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE), np.uint8)
        else:
            spare = np.full(size + 256, POISON, np.uint8)
            self.bytes = spare[-spare.ctypes.data % 256 :][:size]
        self.ptr, self.loans, self.lent = self.bytes.ctypes.data, 0, False
        gpu.memories[self.ptr] = self
        bisect.insort(gpu.addresses, self.ptr)

    def __del__(self):
        if hasattr(self, "ptr"):
            self.gpu.allocated -= self.size
            self.gpu.addresses.remove(self.ptr)


class Loan:
    """A block while arrays use it. It goes back to its pool with the last of them."""

    def __init__(self, memory, size, idle):
        self.memory, self.size, self.ptr, self._idle = memory, size, memory.ptr, idle
        memory.loans, memory.lent, memory.used = memory.loans + 1, True, size

    def __del__(self):
        with suppress(ReferenceError):  # memory that the pool does not own may be gone
            self.memory.lent = False
            self._idle[self.memory.size].append(self.memory)


class MemoryPool:
    """Like CuPy's, it knows nothing of capture, frees its idle blocks when memory runs short, and else never does."""

    def __init__(self, gpu, allocator=None):
        self._gpu, self._allocator = gpu, allocator or (lambda size: Memory(gpu, size))
        self.idle, self._blocks, self._total = defaultdict(list), {}, 0
        gpu.pooled.append(self._blocks)

    def malloc(self, size):
        rounded = max(-(-size // 512), 1) * 512
        memory = self.idle[rounded].pop() if self.idle[rounded] else self._new(rounded)
        loan, block = Loan(memory, size, self.idle), memory.bytes
        if not self._gpu.sparse:
            self._gpu.submit(None, lambda: block.fill(POISON), [memory])
        return loan

    def _new(self, size):
        try:
            memory = self._allocator(size)
        except MemoryError:
            self.free_all_blocks()
            memory = self._allocator(size)
        self._blocks[memory.ptr], self._total = memory, self._total + size
        return memory

    def free_all_blocks(self):
        while self.idle:
            for memory in self.idle.popitem()[1]:
                self._total -= self._blocks.pop(memory.ptr).size

    def total_bytes(self):
        return self._total


@dataclass(frozen=True)
class Launch:
    name: str
    bytes_moved: int


@dataclass
class Record:
    work: list = field(default_factory=list)
    memories: list = field(default_factory=list)
    users: list = field(default_factory=list)
    """Counters of the graphs that use a communicator."""
    broken: bool = False


class SecondStream:
    """Its work runs at a random one of the legal moments: at once, or only when the first stream waits for it.

    So a buffer that is reused too early or read too soon gives wrong numbers, and work that does not wait is a Fault.
    """

    def __init__(self, gpu):
        self._gpu, self._waiting, self.rng = gpu, [], np.random.default_rng(0)
        self.n_submitted = self.n_joined = 0
        self.after = None
        """How much of the first stream's work it has last waited for."""

    def submit(self, name, work, memories):
        if self.after != self._gpu.n_submitted:
            raise Fault("work on the second stream does not wait for all that the first has been given")
        self.n_submitted += 1
        self._waiting.append((self.n_submitted, (name, work, memories)))
        if self.rng.random() < 0.3:
            self._run(self.n_submitted)

    def join(self, count):
        self.n_joined = max(self.n_joined, count)
        self._run(count)

    def _run(self, count):
        while self._waiting and self._waiting[0][0] <= count:
            self._gpu.queue(*self._waiting.pop(0)[1])


class Gpu:
    """A `sparse` card runs three programs of each Triton launch and nothing else, which allows work at full size."""

    def __init__(self, card=CARDS[90], sparse=False):
        self.card, self.sparse, self.allocated = card, sparse, 0
        self.memories, self.addresses, self.pooled = weakref.WeakValueDictionary(), [], []
        self.current_device, self.current_stream, self.allocator = 0, None, None
        self.contexts = set()
        """The cards that have a context. A test adds card 0 to play a user who works there."""
        self.hung = None
        self.record, self.sampled = None, {}
        self.launches, self.variants, self.counts = [], [], Counter()
        self.clock = 0
        """Counts programs run, which is all that timing means here."""
        self.second = SecondStream(self)
        self.uploads = []
        """Pinned buffers whose copies the host has not yet waited for, oldest first."""

    def set_device(self, index):
        if index != INDEX and index not in self.contexts:
            raise Fault(f"a context was made on card {index}, which this process was not given")
        self.contexts.add(index)
        self.current_device = index

    def require_selected(self, stream=True):
        if self.hung:
            raise Fault(self.hung)
        if self.current_device != INDEX or (stream and self.current_stream is None):
            raise Fault("device work outside backend.active()")

    def memory_at(self, start, stop):
        """The block that holds these bytes, which must lie in one live array's allocation."""
        memory = None
        with suppress(KeyError, IndexError):
            memory = self.memories[self.addresses[bisect.bisect_right(self.addresses, start) - 1]]
        if memory is None or not memory.lent or not memory.ptr <= start <= stop <= memory.ptr + memory.used:
            raise Fault("an access outside any live buffer")
        return memory

    def submit(self, name, work, memories):
        """Run `work`, or record it. It returns the bytes that it moved, and must hold no array's loan."""
        self.require_selected()
        self.n_submitted += 1
        self.queue(name, work, memories)

    n_submitted = 0

    def queue(self, name, work, memories):
        if self.record is None:
            self._run(name, work)
        else:
            self.record.work.append((name, work))
            self.record.memories += [weakref.ref(self.memories[memory.ptr]) for memory in memories]

    def _run(self, name, work):
        with np.errstate(all="ignore"):
            moved = work()
        if name:
            self.launches.append(Launch(name, moved))

    def host_transfer(self, kind):
        if self.record is not None:
            raise RuntimeError(f"the current stream is capturing, so {kind} transfers are disallowed")
        self.counts[kind] += 1

    def wait(self, uploads=None):
        """The host waits for the whole queue, or for the part of it that ended with `uploads`."""
        if self.record is not None:
            self.record.broken = True
            raise RuntimeError("cudaErrorStreamCaptureUnsupported: operation not permitted when stream is capturing")
        self.counts["wait for all" if uploads is None else "wait for an event"] += 1
        for upload in list(self.uploads):
            if uploads is None or any(upload is earlier for earlier in uploads):
                self._finish(upload)

    def start_upload(self, pinned):
        if any(np.may_share_memory(pinned, source) for source, _ in self.uploads):
            raise Fault("a pinned buffer was refilled before its last copy was known to be done")
        self.uploads.append((pinned, pinned.copy()))

    def _finish(self, upload):
        self.uploads = [other for other in self.uploads if other is not upload]
        if not np.array_equal(*upload):
            raise Fault("a pinned buffer changed while its copy was queued")

    def begin_capture(self):
        assert self.record is None
        self.record = Record()

    def end_capture(self):
        record, self.record = self.record, None
        if self.second.n_joined < self.second.n_submitted:
            raise RuntimeError("cudaErrorStreamCaptureUnjoined")
        if record.broken:
            raise RuntimeError("cudaErrorStreamCaptureInvalidated")
        return Graph(self, record)


class Graph:
    def __init__(self, gpu, record):
        self._gpu, self._work, self._memories = gpu, record.work, record.memories
        self._states, self._users = self._states_now(), record.users
        for users in self._users:
            users["graphs"] += 1

    def __del__(self):
        for users in self._users:
            users["graphs"] -= 1

    def _states_now(self):
        return [(memory.loans, memory.lent) if (memory := ref()) else None for ref in self._memories]

    def launch(self, stream=None):
        if None in self._states or self._states != self._states_now():
            raise Fault("a graph was replayed over memory that has been freed or reused")
        self._gpu.counts["replay"] += 1
        for name, work in self._work:
            self._gpu.submit(name, work, [])
