"""Sharing buffers on the simulated GPU, with a second replica that only answers."""

import pytest

from polytrain import PolytrainError

torch = pytest.importorskip("torch")


def test_steps_wait_for_nothing_send_what_changes_and_refuse_what_was_missed(simulator):
    from polytrain_torch.strategies.shared_buffers import SharedBuffers

    model, sent = torch.nn.Module(), []
    for name, size in {"small": 1, "queue": 2**17, "late": 2**18, "mask": 2**19}.items():
        model.register_buffer(name, torch.zeros(size, device="cuda"))
    shared = SharedBuffers(
        {"": model},
        lambda report: [report, (*report[:2], {}, report[3])],
        lambda row: sent.append(len(row) // 4),
        is_chief=False,
        sends_all=False,
    )

    def step():
        sent.clear()
        shared.before_step()
        model.queue.data.add_(1)
        return sorted(sent)

    assert step() == [1, 2**17, 2**18, 2**19]
    assert step() == [1, 2**17]
    simulator.clear_counts()
    model.late.add_(1)
    assert step() == [1, 2**17, 2**18]
    assert step() == [1, 2**17] and not simulator.waits
    shared.check()
    step()
    model.mask.data.add_(1)
    shared.check()
    with pytest.raises(PolytrainError, match=r"mask came apart"):
        step()
