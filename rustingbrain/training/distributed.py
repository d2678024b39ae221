"""The processes that train one model together. MPI is imported only where a launcher has started several."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from ..backends import Backend
from ..backends.collectives import Collectives
from ..backends.placement import place
from ..extras import install_line

GRACE_SECONDS = 10.0
"""How long a process that has failed may take to say why and to exit."""


def launched_processes() -> int:
    """How many copies of this program were started together, by the launcher's own variables."""
    names = ["OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"]
    # sbatch and salloc set no step's variables. `srun --pty` sets them for a shell, which runs one program at a time.
    if "SLURM_PTY_PORT" not in os.environ or "MPI_LOCALNRANKS" in os.environ:
        names += ["PMI_SIZE", "SLURM_STEP_NUM_TASKS"]
    return next((int(value) for name in names if (value := os.environ.get(name, "")).isdecimal()), 1)


def _refuse_other_launchers() -> None:
    """torchrun, accelerate, deepspeed and Kubeflow start processes for torch.distributed, and MPI cannot join them."""
    size = os.environ.get("WORLD_SIZE", "")
    if not size.isdecimal() or int(size) <= 1 or int(size) == launched_processes():
        return
    # A cluster may set RANK for a whole machine, on which mpiexec then starts us. LOCAL_RANK is a launcher's.
    if "LOCAL_RANK" in os.environ or ("RANK" in os.environ and launched_processes() == 1):
        raise ValueError(
            f"{size} processes were launched by torchrun or the like (WORLD_SIZE is set), and would each train alone. "
            f"Start them with `mpiexec -n {size}` instead, which comes with: {install_line('mpi')}"
        )


class World:
    """`World()` is one process alone, and `World(communicator)` those of an mpi4py communicator.

    Every process must call the same methods in the same order.
    """

    def __init__(self, communicator: Any = None) -> None:
        self.rank, self.size, self.local_rank, self.local_size = 0, 1, 0, 1
        if communicator is not None:
            from mpi4py import MPI
            from mpi4py.util import pkl5

            self._all = pkl5.Intracomm(communicator.Dup())  # apart from the user's messages, and for objects past 2 GiB
            self._local = communicator.Split_type(MPI.COMM_TYPE_SHARED)
            self.rank, self.size = communicator.rank, communicator.size
            self.local_rank, self.local_size = self._local.rank, self._local.size

    def __repr__(self) -> str:
        return f"World(process {self.rank} of {self.size})"

    @classmethod
    def launched(cls) -> "World":
        """The processes that mpiexec or srun started. From here on, an uncaught exception in one stops them all."""
        _refuse_other_launchers()
        if (expected := launched_processes()) <= 1:
            return cls()
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:  # the latter if mpi4py finds no MPI library
            raise ValueError(
                f"{expected} processes were launched, and would each train alone without MPI. "
                f"Start one process, or run: {install_line('mpi')}"
            ) from error
        if MPI.COMM_WORLD.size != expected:
            raise ValueError(
                f"{expected} processes were launched, but MPI counts {MPI.COMM_WORLD.size}: the launcher does not suit "
                f"the MPI that mpi4py loaded ({MPI.get_vendor()[0]}). Use that MPI's own mpiexec, or srun --mpi=pmi2."
            )
        return _everyone()

    def broadcast[T](self, value: T) -> T:
        """Rank 0's value."""
        return value if self.size == 1 else self._all.bcast(value)

    def gather[T](self, value: T) -> list[T]:
        """Every process's value on rank 0, and none on the others."""
        return [value] if self.size == 1 else self._all.gather(value) or []

    def gather_all[T](self, value: T) -> list[T]:
        """Every process's value, by rank, on all of them."""
        return [value] if self.size == 1 else self._all.allgather(value)

    def barrier(self) -> None:
        """Wait for all the others."""
        if self.size > 1:
            self._all.Barrier()

    def connect(self, backend: Backend) -> Collectives | None:
        """What moves the backend's arrays between the processes, if there are several."""
        return None if self.size == 1 else backend.connect(self._all)

    def placement(
        self, backend: str | Backend = "auto", threads: int | None = None
    ) -> tuple[str | Backend, int | None]:
        """This process's backend and threads: a GPU of its own, or its share of the machine's cores."""
        if self.local_size == 1 or isinstance(backend, Backend):
            return backend, threads
        return place(backend, threads, self.local_rank, self._local.allgather)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """An exception goes on its way, and this process takes the others with it when it exits, or soon without."""
        try:
            yield
        except BaseException as error:
            if self.size > 1 and not (isinstance(error, SystemExit) and not error.code):
                from mpi4py.run import set_abort_status

                set_abort_status(error)
                watchdog = threading.Timer(GRACE_SECONDS, self._give_up, [error])
                watchdog.daemon = True
                watchdog.start()
            raise

    def _give_up(self, error: BaseException) -> None:
        traceback.print_exception(error)
        os._exit(1)  # MPI may not be called from this thread; the launcher sees the exit, and stops the others


class PlannedWorld(World):
    """The first of so many processes that do not exist, for a memory plan."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = self.local_size = size

    def gather_all[T](self, value: T) -> list[T]:
        return [value] * self.size


@cache
def _everyone() -> World:
    from mpi4py import MPI
    from mpi4py.run import set_abort_status

    report = sys.excepthook

    def report_and_stop(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        set_abort_status(error)  # MPI's usual ending would wait for the others, which wait for this one
        report(kind, error, trace)

    sys.excepthook = report_and_stop
    return World(MPI.COMM_WORLD)
