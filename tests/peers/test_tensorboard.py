from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rustingbrain.formats.metrics import MetricsLog


def test_tensorboard_reads_a_resumed_run_once(tmp_path):
    for first, last, loss in [(0, 5, 1.0), (3, 6, 2.0)]:
        log = MetricsLog(tmp_path, first)
        for step in range(first + 1, last + 1):
            log.write([{"step": step, "loss": loss, "expert_load": [[0.5, 1.5]]}])
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [
        *zip(range(1, 7), [1] * 3 + [2] * 3, strict=True)
    ]
    assert events.Scalars("least_expert_load/0")[-1].value == 0.5
