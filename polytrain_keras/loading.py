"""Keras's `PyDataset`."""

import keras

from polytrain.data.iterables.user_loader import IndexedBatches


def adopt(data: object) -> IndexedBatches | None:
    return PyDatasetBatches(data) if isinstance(data, keras.utils.PyDataset) else None


class PyDatasetBatches(IndexedBatches):
    def length(self) -> int | None:
        return self.data.num_batches or super().length()

    def is_endless(self) -> bool:
        return self.data.num_batches is None
