"""CuPy's NCCL wrapper over MPI, between processes that each have a simulated card. Calls join the card's queue."""

from collections import Counter

import numpy as np

from rustingbrain.backends.operands import BFLOAT16

from .gpu import Fault

TYPES, SUM = {7: np.float32, 8: np.float64, 9: BFLOAT16}, 0
STREAM = 0x5000


class Nccl:
    def __init__(self, gpu, communicator):
        self.NcclCommunicator = lambda *arguments: NcclCommunicator(self, gpu, communicator, *arguments)
        self._group = None

    def get_unique_id(self):
        return np.random.default_rng().bytes(128)

    def groupStart(self):
        self._group = []

    def groupEnd(self):
        calls, self._group = self._group, None
        for call in calls:
            call()

    def _call(self, call):
        """In a group, nothing is queued before its end."""
        call() if self._group is None else self._group.append(call)


class NcclCommunicator:
    def __init__(self, nccl, gpu, communicator, ndev, commId, rank):
        gpu.require_selected()
        if communicator.allgather((ndev, commId, rank)) != [(communicator.size, commId, i) for i in range(ndev)]:
            raise Fault("the processes disagree on their number, their ranks or the address")
        self._nccl, self._gpu, self._all = nccl, gpu, communicator
        self._users = Counter()

    def __del__(self):
        """ncclCommDestroy waits until every graph that uses the communicator has been destroyed."""
        if self._users["graphs"]:
            self._gpu.hung = "NCCL's communicator was destroyed before a graph that uses it, which waits for ever"
            raise Fault(self._gpu.hung)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        self._queue("allReduce", sendbuf, recvbuf, count, datatype, op, None, stream)

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        self._queue("reduce", sendbuf, recvbuf, count, datatype, op, root, stream)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        self._queue("broadcast", sendbuff, recvbuff, count, datatype, SUM, root, stream)

    def _queue(self, name, source, target, count, datatype, op, root, stream):
        if op != SUM or stream not in (STREAM, STREAM + 1):
            raise Fault("a collective with the wrong operation or stream")
        if self._gpu.record is not None:
            self._gpu.record.users.append(self._users)
        size, world = count * np.dtype(TYPES[datatype]).itemsize, self._all
        memories = [self._gpu.memory_at(address, address + size) for address in (source, target)]
        sent, received = (
            memory.bytes[address - memory.ptr :][:size].view(TYPES[datatype])
            for memory, address in zip(memories, (source, target), strict=True)
        )

        def work():
            calls, arrays = zip(*world.allgather(((name, count, datatype, root), sent)), strict=True)
            if len(set(calls)) > 1:
                raise Fault(f"the processes are in different collectives: {calls}")
            if name != "reduce" or root == world.rank:
                received[...] = arrays[root] if name == "broadcast" else sum(arrays)
            return 2 * size

        queue = self._gpu if stream == STREAM else self._gpu.second
        self._nccl._call(lambda: queue.submit(f"nccl.{name}", work, memories))
