"""The losses, against torch's."""

import pytest

from polytrain import PolytrainError, Trainer, losses, optim
from tests.metrics.test_metrics import IGNORED, SCORES, score


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("weights", [None, [0.1, 1.0, 2.0, 0.0]])
def test_cross_entropy_equals_torchs(backend, torch, weights, smoothing):
    scores = SCORES.transpose(0, 2, 1)
    loss = losses.CrossEntropy(ignore_index=255, class_weights=weights, label_smoothing=smoothing, class_axis=1)
    theirs = torch.nn.CrossEntropyLoss(
        weights and torch.tensor(weights, dtype=torch.float64), ignore_index=255, label_smoothing=smoothing
    )
    expected = theirs(torch.tensor(scores), torch.tensor(IGNORED).long()).item()
    assert score(backend, scores, IGNORED, loss)["loss"] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("ours", "theirs"), [("MSE", "MSELoss"), ("L1", "L1Loss"), ("BinaryCrossEntropy", "BCEWithLogitsLoss")]
)
def test_elementwise_loss_equals_torchs(backend, torch, ours, theirs):
    outputs, targets = 30 * SCORES, (SCORES[::-1] > 0).astype(float)
    expected = getattr(torch.nn, theirs)()(torch.tensor(outputs), torch.tensor(targets)).item()
    assert score(backend, outputs, targets, getattr(losses, ours)())["loss"] == pytest.approx(
        expected, rel=1e-12
    )
    with pytest.raises(PolytrainError, match="Reshape the targets"):
        score(backend, outputs, targets[..., :1], getattr(losses, ours)())


def test_a_strategy_may_take_the_sums_and_the_weights_from_its_program(torch):
    program = Trainer(torch.nn.Linear(2, 2), loss=losses.MSE(), optimizer=optim.SGD(0.1)).program
    outputs, targets = torch.ones(3, 2), torch.zeros(3, 2)
    assert (program.loss_sums(outputs, targets), program.loss_weights(targets)) == ({"": 6}, 6)
    assert (program.rates_of(""), program.constraints(), program.follows_masks) == (slice(0, 1), {}, False)
    assert program.state_of("a", program.merged_state({"a": {"step": 1}, "b": {"step": 2}})) == {"step": 1}
