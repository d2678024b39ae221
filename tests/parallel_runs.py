"""What tests/test_parallel.py has mpiexec run: `python -m tests.parallel_runs NAME [ARGUMENT]`."""

import os
import signal
import sys
import time
import warnings
from dataclasses import replace

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain.backends import collectives
from rustingbrain.training import distributed as worlds
from rustingbrain.training import stages
from tests.test_own_loss import GatedBlock
from tests.toys import DENSE, MOE, batch, blobs, with_lively_weights


def uneven(step, size=5):
    """The first two sequences, all of one process's share, have three targets between them."""
    inputs, targets = batch(step, size)
    return inputs, np.where(np.arange(16) < np.array([3, 0, 16, 9, 1])[-size:, None], targets, -100)


def assert_close(found, wanted, tolerance):
    for name in wanted:
        error = np.linalg.norm(found[name].astype(float) - wanted[name].astype(float))
        assert error <= tolerance * np.linalg.norm(wanted[name].astype(float)), (name, error)
    assert list(found) == list(wanted)


def compare(world, make, optimizer, batches, tolerance=1e-5, **options):
    """Several processes against one. Returns both trainers."""
    together, alone = (rb.Trainer(make(), optimizer, 0.5, world=w, **options) for w in (world, None))
    for each in batches:
        found, wanted = ((float(t.step(*each)), t.gradient_norm, t.evaluate(*each)) for t in (together, alone))
        assert found == pytest.approx(wanted, rel=tolerance)
        assert world.gather_all(found) == [found] * world.size
    weights, state = together.model.state_dict(), dict(together.state())
    np.testing.assert_equal(weights, world.broadcast(weights))
    assert_close(weights, alone.model.state_dict(), tolerance)
    assert_close(state, dict(alone.state()) if world.rank == 0 else {}, 10 * tolerance)
    return together, alone


def restore(trainer, source):
    state = dict(source.state())
    state = source.world.broadcast(state)
    trainer.model.load_state_dict(source.model.state_dict())
    trainer.load_state(lambda name, shape: state[name])


def on_the_cpu(world):
    collectives.MESSAGE = 5000
    _, threads = world.placement("cpu")
    assert threads == max(1, rb.get_backend("cpu").threads // world.size)

    def lm(config, precision="float32", backend="cpu"):
        return lambda: with_lively_weights(rb.TransformerLm(config, backend, precision, threads=threads))

    batches = [uneven(0), uneven(1), uneven(2, size=1), uneven(3)]  # one sequence leaves the others without a share
    for config in (DENSE, replace(MOE, dropout=0.1)):
        # With the default eps, AdamW magnifies the rounding of the few gradients that cancel to about 1e-8.
        for optimizer in (rb.AdamW(3e-3, eps=1e-6), rb.Muon(3e-3)):
            compare(world, lm(config), optimizer, batches, micro_batch_size=2)
    compare(world, lm(config, "float64", "numpy"), rb.AdamW(3e-3), batches, 1e-12)
    compare(world, lambda: rb.Network([5, 2, 3], output="softmax"), rb.Muon(0.01), [blobs()] * 3)

    def summed(model, inputs, targets):
        return -model.logprobs(inputs, targets).sum(axis=1)

    trainers = compare(world, lm(DENSE), rb.SGD(0.01), batches, micro_batch_size=2, loss=summed)
    assert_close(*(trainer.gradients(*batches[0]) for trainer in trainers), 1e-4)

    # At the default precision: the state passes through one process and back, and nothing of it changes.
    together, alone = compare(world, lm(MOE, "auto"), rb.Muon(3e-3), batches[:1], 1e-2, moments="bfloat16")
    twin = rb.Trainer(lm(MOE, "auto")(), rb.Muon(3e-3), 0.5, moments="bfloat16", world=world)
    restore(alone, together)
    restore(twin, alone)
    for trainer in (together, twin):
        trainer.step(*batches[1])
    np.testing.assert_equal(dict(twin.state()), dict(together.state()))
    np.testing.assert_equal(twin.model.state_dict(), together.model.state_dict())

    # One element of one process's gradient is not finite. All of them skip, and no trace of the step is left.
    trainer, clean = (rb.Trainer(lm(DENSE)(), rb.Muon(), world=world) for _ in range(2))
    trainer._storage.flat.gradients[-1] = np.nan if world.rank == 0 else 0
    trainer.step(*batches[0])
    for each in (trainer, clean):
        each.step(*batches[1])
    assert (trainer.skipped_updates, trainer.skipped_in_a_row) == (1, 0)
    np.testing.assert_equal(trainer.model.state_dict(), clean.model.state_dict())

    with pytest.raises(ValueError, match="need the same optimizer, but 0 and 1 differ"):
        rb.Trainer(trainer.model, rb.AdamW(0.1 * world.rank), world=world)
    net = rb.Trainer(rb.Network([2, 2], seed=world.rank), world=world).model
    np.testing.assert_equal(net.state_dict(), rb.Network([2, 2], seed=0).state_dict())


def sharded(world):
    collectives.MESSAGE, stages.STACK_ELEMENTS = 5000, 3000

    def lm(config, precision="float32", **options):
        return lambda: with_lively_weights(rb.TransformerLm(config, "cpu", precision, threads=1, **options))

    def twice(model, inputs, targets):
        return -model.logprobs(inputs, targets).sum(axis=1) + model.logits(inputs[:, :3]).mean(axis=(1, 2))

    batches = [uneven(0), uneven(1), uneven(2, size=1), uneven(3)]
    adamw, options = rb.AdamW(3e-3, eps=1e-6), dict(shard=True, micro_batch_size=1)
    for config in (DENSE, replace(MOE, dropout=0.1, n_layers=3, tie_embeddings=False, qk_norm=True)):
        for optimizer, recompute in ((adamw, 0), (rb.Muon(3e-3), 2)):
            together, alone = compare(world, lm(config), optimizer, batches, recompute=recompute, **options)
            assert_close(together.gradients(*batches[0]), alone.gradients(*batches[0]), 1e-4)
    held = sum(values.size for values in together._paged.values.values())
    assert held < 1.3 * alone.model.n_parameters / world.size
    compare(world, lm(DENSE, block=GatedBlock), rb.SGD(0.01), batches, loss=twice, **options)
    compare(world, lm(MOE, "bfloat16"), rb.SGD(0.01), batches, 5e-3, **options)
    for shard in (False, True):  # each rounds other sums
        compare(world, lm(DENSE), rb.SGD(0.1), batches, 2e-2, state="bfloat16", shard=shard)

    # Outside the trainer every process gathers the model, and the next step shards it again.
    inputs = batches[0][0]
    np.testing.assert_allclose(together.model.logits(inputs), alone.model.logits(inputs), atol=1e-3)
    assert float(together.step(*batches[0])) == pytest.approx(float(alone.step(*batches[0])), rel=1e-5)
    assert together.model.shards
    restore(together, alone)
    assert together.evaluate(*batches[1]) == pytest.approx(alone.evaluate(*batches[1]), rel=1e-6)


def sharded_fit(world, folder):
    def loss(model, inputs, targets):
        assert model.has_absent_weights
        return -model.logprobs(inputs, targets).mean(axis=1)

    lm, seen = rb.TransformerLm(DENSE, "cpu", threads=1, lazy=True), []
    callbacks = [lambda history: seen.append(history.steps) or history.steps == 3] if world.rank == 0 else []
    assert lm.fit(batch, 9, loss=loss, shard=True, callbacks=callbacks, progress=False).steps == 3
    wanted = lm.logits([[1, 2]])
    lm.save(f"{folder}/model")
    world.barrier()
    np.testing.assert_allclose(rb.load(f"{folder}/model", "cpu").logits([[1, 2]]), wanted, atol=1e-5)
    lm.fit(batch, 1, shard=True, progress=False)
    lm.fit(lambda step: batch(step, 1), 2, out=f"{folder}/run", progress=False)


def on_simulated_cards(world):
    from mpi4py import MPI

    from rustingbrain.backends.cuda import nccl as collectives
    from rustingbrain.backends.cuda import tuner
    from tests.cuda.simulated import libraries, nccl
    from tests.cuda.simulated.gpu import INDEX, Gpu

    warnings.simplefilter("error", UserWarning)
    tuner.REPEATS, config = 1, replace(DENSE, n_layers=1, d_model=32, d_ff=24)
    for name, precision, optimizer in (("cuda", "bfloat16", rb.Muon(3e-3)), ("cupy", "float32", rb.AdamW(3e-3))):
        gpu = Gpu()
        libraries.install(pytest.MonkeyPatch(), gpu)
        collectives.import_nccl = lambda gpu=gpu: nccl.Nccl(gpu, MPI.COMM_WORLD)
        assert world.placement("auto") == (f"cuda:{world.local_rank}", None)
        backend = rb.get_backend(f"{name}:{INDEX}")
        backend.verify = False
        make, tolerance = lambda: rb.TransformerLm(config, backend, precision), 1e-5 if name == "cupy" else 1e-2  # noqa: B023
        compare(world, make, optimizer, [uneven(step, size=3) for step in range(3)], tolerance)
        assert gpu.counts["replay"] >= 4
    gpu = Gpu()
    libraries.install(pytest.MonkeyPatch(), gpu)
    collectives.import_nccl = lambda: nccl.Nccl(gpu, MPI.COMM_WORLD)
    backend, config = rb.get_backend(f"cuda:{INDEX}"), replace(config, n_layers=3)
    backend.verify, batches = False, [uneven(step, size=3) for step in range(3)]
    compare(world, lambda: rb.TransformerLm(config, backend, "float32"), rb.SGD(0.1), batches, shard=True)
    assert gpu.counts["replay"] >= 4 and gpu.second.n_submitted > 20

    # A missing event shows.
    gpu.second.join = lambda count: setattr(gpu.second, "n_joined", count)
    with pytest.raises(AssertionError):
        compare(world, lambda: rb.TransformerLm(config, backend, "float32"), rb.SGD(0.1), batches[:1], shard=True)


def one_dies(world, how):
    if how == "caught":
        worlds.GRACE_SECONDS = 0.1
    if world.rank == 0:
        world.barrier()
    elif how == "killed":
        os.kill(os.getpid(), signal.SIGTERM)
    elif how == "uncaught":
        raise OSError("the disk is full")
    try:
        with world.all_or_nothing():
            raise OSError("the disk is full")
    except OSError as error:
        if how == "caught":
            time.sleep(60)
        sys.exit(str(error))


if __name__ == "__main__":
    launched = rb.World.launched()
    globals()[sys.argv[1]](launched, *sys.argv[2:])
    if launched.rank == 0:
        print(f"{launched.size} processes agree")
