"""Data is known again whatever its augmentation draws, and told from other data of the same length."""

import json

import numpy as np
import pytest

from polytrain.data.loading.fingerprints import differ
from tests.data.iterables.test_plain_loop import opened
from tests.support.models import rows

X, Y = rows(32)


class Unseeded:
    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return X[index] + np.random.default_rng().random(), self.labels[index]


def fingerprint(data):
    return json.loads(json.dumps(opened(data).fingerprint))


@pytest.mark.parametrize("form", [lambda labels: (X, labels), Unseeded])
def test_other_labels_differ_and_other_draws_do_not(form):
    assert not differ(fingerprint(form(Y)), fingerprint(form(Y)))
    assert differ(fingerprint(form(Y)), fingerprint(form(Y + 1)))


def test_rounding_is_no_difference():
    assert not differ(fingerprint((X / 3, Y)), fingerprint(((X / 3).astype(np.float32), Y)))


def test_folds_of_one_data_set_differ(torch):
    def fold(indices):
        sampler = torch.utils.data.SubsetRandomSampler(indices)
        return fingerprint(torch.utils.data.DataLoader(list(zip(X, Y, strict=True)), 4, sampler=sampler))

    assert differ(fold(range(16)), fold(range(16, 32))) and not differ(fold(range(16)), fold(range(16)))
