"""A classifier's head that starts from logistic regression. scikit-learn is the oracle."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from polytrain import PolytrainError
from polytrain.families.assembly import Training
from polytrain.families.classification import Classification
from polytrain.families.classification.linear_probe import logistic_regression

pytestmark = pytest.mark.usefixtures("private_cache")

SMALL = {
    "effort": None,
    "pretrained": False,
    "model.width": 2,
    "model.stages": 1,
    "data.size": 16,
    "batch_size": 4,
}


def recipe_for(folder, keys):
    if not (folder / "data").exists():
        Classification({"data.size": 16}).data.write_synthetic(folder / "data", 24)
    return Classification({"data.root": str(folder / "data"), **keys})


def test_regression_finds_scikit_learns_optimum():
    x, y = load_digits(return_X_y=True)
    oracle = LogisticRegression(C=0.01 / x.var(0).mean(), tol=1e-8, max_iter=5000).fit(x, y)
    weight, bias = logistic_regression(x, y, 10)
    odds = np.exp(x @ weight.T + bias)
    np.testing.assert_allclose(odds / odds.sum(1, keepdims=True), oracle.predict_proba(x), atol=0.01)


def test_an_absent_class_and_features_that_never_vary_give_finite_weights():
    weight, bias = logistic_regression(np.ones((6, 3)), np.array([0, 0, 0, 0, 1, 1]), 3)
    assert not weight.any() and bias[0] > bias[1] > bias[2] > -np.inf


def test_a_new_run_starts_from_the_probe_and_a_resumed_one_does_not(backend, tmp_path, monkeypatch):
    keys = {**SMALL, "backend": backend, "head_init": "linear_probe", "loss.balance": 0.5, "lr": 1e-12}
    keys |= {"compile": False, "eval.enabled": False}
    recipe = recipe_for(tmp_path, keys | {"steps": 1})
    trainer, samples = Training(recipe).trainer(progress=False), recipe.data.split("train")
    images = np.stack([recipe.predictor.prepare_image(sample.image) for sample in samples])
    trainer.load(
        {"head.weight": np.eye(len(recipe.classes), 2), "head.bias": np.zeros(len(recipe.classes))}, False
    )
    expected, _ = logistic_regression(
        trainer.predict(images)[:, :2], [sample.label for sample in samples], len(recipe.classes)
    )

    Training(recipe).run(str(tmp_path / "run"))
    trainer.load(tmp_path / "run")
    np.testing.assert_allclose(trainer.weights()["head.weight"], expected, rtol=1e-3, atol=1e-5)
    monkeypatch.setattr(Classification.Lifecycle, "start", None)
    assert Training(recipe_for(tmp_path, keys | {"steps": 2})).run(str(tmp_path / "run"), resume=True).step == 2


@pytest.mark.parametrize(
    ("keys", "chosen"), [({}, "linear_probe"), ({"pretrained": False}, "random"), ({"effort": None}, "random")]
)
def test_the_plan_probes_only_pretrained_features(keys, chosen, tmp_path):
    (recipe := recipe_for(tmp_path, keys)).planner.plan()
    assert recipe.config.head_init == chosen


def test_a_network_that_the_user_wrote_is_refused():
    class Mine(Classification):
        def network(self):
            return super().network()

    with pytest.raises(PolytrainError, match="head_init=linear_probe needs the built-in"):
        Training(Mine({**SMALL, "data.synthetic": 8, "head_init": "linear_probe"}))
