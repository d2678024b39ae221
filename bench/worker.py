"""Trains in a process of its own, so that each contender has its own thread pool, peak memory and crashes."""

import gc
import multiprocessing
import resource
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rustingbrain.diagnostics.timing import time_steps
from rustingbrain.diagnostics.workloads import Workload

OURS, OURS_FLOAT8 = "rustingbrain", "rustingbrain float8"
CAPTURED = "captured"
PROFILED_STEPS = 3
LEARNING_RATE = 1e-4


class WorkerError(RuntimeError):
    pass


class Contender:
    """The side that lives in the worker. `mode` is one of ours or one of PyTorch's."""

    trainer = None

    def open(self, workload, mode, device, precision):
        """Build a model in place of the last one, and return the seconds from then to the end of its first step."""
        self.trainer, self.workload, self.device = None, workload, device
        self.ours = mode in (OURS, OURS_FLOAT8)
        gc.collect()
        start = time.perf_counter()
        if self.ours:
            self.trainer = workload.trainer(device, "float8" if mode == OURS_FLOAT8 else precision)
        else:
            from . import peer

            peer.release_memory(device)
            self.trainer = peer.Trainer(
                workload.config, device, precision, mode, LEARNING_RATE, workload.micro_batch_size
            )
        self.loss = float(self.trainer.step(*workload.batch(0)))
        return time.perf_counter() - start

    def time(self, seconds, rounds=1):
        """Seconds a step, in each round."""
        return time_steps(self.trainer, self.workload, seconds, rounds)

    def compile(self, workload, mode, device):
        """Compile a mode, and time nothing: the device is shared with other workers that do the same."""
        if mode in (OURS, OURS_FLOAT8):  # one layer has the same kernels, and so few rows are not tuned
            shallow = replace(workload.config, n_layers=1)
            self.open(Workload(shallow, 1, 16), mode, device, "bfloat16")
            return
        import torch

        from . import peer

        size = workload.micro_batch_size or workload.batch_size
        trainer = peer.Trainer(workload.config, device, "bfloat16", mode, LEARNING_RATE)
        with trainer.autocast, suppress(torch.OutOfMemoryError):  # the forward pass compiles it all, and then runs
            trainer.forward(*(ids[:size] for ids in trainer.uploaded(*workload.batch(0))))
        del trainer
        gc.collect()
        peer.release_memory(device)

    def time_by_kernel(self):
        """Milliseconds of a step on a GPU, by the kernel's name. PyTorch's profiler sees into our graphs too."""
        from torch.profiler import ProfilerActivity, profile

        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for step in range(PROFILED_STEPS):
                float(self.trainer.step(*self.workload.batch(step)))
        times = Counter()
        for event in profiler.events():
            if event.device_type.name == "CUDA":
                times[event.name[:100]] += event.device_time / 1000 / PROFILED_STEPS
        return dict(times.most_common())

    def facts(self):
        version = sys.modules["rustingbrain" if self.ours else "torch"].__version__
        facts = {"version": str(version), "first_loss": self.loss, "peak_mib": self.peak_mib()}
        if self.ours and (tuner := getattr(self.trainer.model.backend, "tuner", None)):
            facts["tuning_ms"] = tuner.milliseconds
        return facts

    def peak_mib(self):
        """Of the device on a GPU, and of the whole process otherwise."""
        if self.device == "cuda" and self.ours:
            return self.trainer.model.backend.peak_memory() / 2**20
        if self.device == "cuda":
            return sys.modules["torch"].cuda.max_memory_reserved() / 2**20
        return peak_resident_mib()


def peak_resident_mib():
    if sys.platform == "linux":  # where getrusage would include the parent's peak
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _serve(pipe, kind):
    contender = kind()
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((True, getattr(contender, method)(*arguments)))
        except Exception:
            pipe.send((False, traceback.format_exc()))


class Worker:
    """Calls a Contender's methods in another process."""

    def __init__(self, kind=Contender):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, kind))
        self._process.start()
        theirs.close()

    def call(self, method, *arguments, timeout=None):
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(timeout):
                self._process.kill()
                raise WorkerError("out of time")
            worked, result = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            raise WorkerError(f"the process ended with code {self._process.exitcode}") from None
        if not worked:
            raise WorkerError(result)
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._process.kill()
        self._process.join()
