"""The data sets of Hugging Face's `datasets`, which either adapter may be given."""

from polytrain.data.iterables.user_loader import UserLoader
from polytrain.errors import PolytrainError
from polytrain.utils.origins import package_of
from polytrain.utils.tree import Tree


def adopt(data: Tree) -> "HubStream | None":
    kinds = {kind.__name__ for kind in type(data).__mro__ if package_of(kind) == "datasets"}
    if kinds & {"DatasetDict", "IterableDatasetDict"}:
        raise PolytrainError(
            f"The data holds several splits. Pass one of them, such as data[{next(iter(data))!r}]."
        )
    return HubStream(data) if "IterableDataset" in kinds else None


class HubStream(UserLoader):
    is_stream = gives_samples = True

    def __init__(self, data: Tree) -> None:
        super().__init__(data)
        self.has_state &= not _has_shuffle_buffer(getattr(data, "_ex_iterable", None))

    def apply_loaded_state(self) -> None:
        """It would apply the state again at each pass of that epoch."""
        super().apply_loaded_state()
        self.data.load_state_dict({})


def _has_shuffle_buffer(stage: object) -> bool:
    """A stream's state leaves out the samples that wait in such a buffer."""
    inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return hasattr(stage, "buffer_size") or any(_has_shuffle_buffer(part) for part in inner if part is not None)
