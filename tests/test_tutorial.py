"""The tutorial's blocks run in order, and give what its text says."""

import re
from pathlib import Path

import numpy as np

from tests.support.places import REPOSITORY

TUTORIAL = (REPOSITORY / "docs" / "tutorial.md").read_text()


def test_tutorial_gives_what_it_says(both_backends, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "tutorial"}
    for block in re.findall(r"```python\n(.*?)```", TUTORIAL, re.DOTALL):
        exec(block, names)
    first, second, third, val = (names[name] for name in ("first", "second", "third", "val"))

    assert [first.step, second.step, third.step] == [60, 120, 180]
    assert first.metrics["val/accuracy"] > 0.8
    assert third.metrics["val/accuracy"] > 0.88
    assert names["scores"]["accuracy"] == np.mean(names["logits"].argmax(axis=1) == val[1])
    assert names["trainer"].backend == "tf"

    listed = re.findall(r"^\| `(.+?)` \|", TUTORIAL, re.MULTILINE)
    assert listed and [name for name in listed if not Path("runs/tutorial", name).exists()] == []

    on_torch = names["make_trainer"]("torch")
    unbroken = on_torch.fit(names["train"], val=val, epochs=6, batch_size=50, overwrite=True)
    val_loss = {line["step"]: line.get("val/loss") for line in unbroken.history}
    assert second.metrics["val/loss"] == val_loss[120]
    np.testing.assert_allclose(third.metrics["val/loss"], val_loss[180], rtol=1e-3)
