import numpy as np
import pytest

from polytrain import PolytrainError, schedules


@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        (schedules.Cosine(0.1, 30, end=0.01), "CosineAnnealingLR", {"T_max": 30, "eta_min": 0.01}),
        (schedules.Polynomial(0.1, 20, power=0.9), "PolynomialLR", {"total_iters": 20, "power": 0.9}),
        (schedules.Step(0.1, 7, gamma=0.5), "StepLR", {"step_size": 7, "gamma": 0.5}),
        (schedules.MultiStep(0.1, [3, 11]), "MultiStepLR", {"milestones": [3, 11]}),
        (schedules.Warmup(0.1, 5, start=0.2), "LinearLR", {"start_factor": 0.2, "total_iters": 5}),
        (schedules.Constant(0.1), "ConstantLR", {"factor": 1.0}),
    ],
)
def test_schedule_equals_torchs(torch, ours, name, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    theirs, expected = getattr(torch.optim.lr_scheduler, name)(optimizer, **options), []
    for _ in range(30):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        theirs.step()
    np.testing.assert_allclose([ours(step) for step in range(30)], expected, atol=1e-15)


def test_schedules_compose_and_take_epochs():
    schedule = schedules.Floor(schedules.Warmup(schedules.MultiStep(1.0, ["1ep", "2ep"]), "0.5ep"), 0.05)
    resolved = schedules.in_steps(schedule, steps_per_epoch=4)
    np.testing.assert_allclose([resolved(step) for step in (0, 1, 2, 4, 8)], [0.05, 0.5, 1, 0.1, 0.05])
    with pytest.raises(PolytrainError, match="length of an epoch is not known"):
        schedule(0)


@pytest.mark.parametrize("length", ["2 epochs", -1, 1.5, "10min", None, True])
def test_bad_length_is_refused_at_once(length):
    with pytest.raises(PolytrainError, match="Cosine's length"):
        schedules.Cosine(0.1, length)
