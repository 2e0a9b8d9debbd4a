"""The weights of a `torch.nn.Module`, as its own `state_dict` and `load_state_dict` see them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from polytrain.errors import PolytrainError, listing
from polytrain.native.weights import METADATA, ExtraState, LoadReport, Rename, moved_paths
from polytrain.utils.weight_names import LOSS_PREFIX
from polytrain_torch import arrays, stored_values
from polytrain_torch.native import extra_state, loading, saving

STATE_DICT = "state_dict"
"""In a run's extra state, what the model's `state_dict` does beside listing tensors."""
OTHER_VALUES = "other values"
"""In place of that, the values of any other source that are no arrays, such as the `_extra_state` of a torch file."""


class ModuleState:
    """A checkpoint holds the live tensors, which an exact resume needs, and beside them what `state_dict` computes."""

    def __init__(self, root: Module) -> None:
        self._root = root
        self._trained: set[str] = set()
        self._grown: set[str] = set()
        self.note_shapes()

    def note_shapes(self) -> None:
        self._first_shapes = self._buffer_shapes(self.tensors())

    def _buffer_shapes(self, tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
        buffers = {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, Parameter)}
        return {name: buffer.shape for name, buffer in buffers.items() if not is_lazy(buffer)}

    def tensors(self) -> dict[str, Tensor]:
        return self._tensors(saving.read(self._root))

    def _tensors(self, state: saving.StateDict) -> dict[str, Tensor]:
        """What `state_dict` only drops, as it may a frozen backbone, is not saved unless it is trained."""
        self._trained |= {name for name, tensor in state.left_out.items() if tensor.requires_grad}
        is_converted = bool(arrays.tensors_in(state.computed))
        return state.live | {
            name: tensor for name, tensor in state.left_out.items() if is_converted or name in self._trained
        }

    def weights(self, read: Callable[[list[str]], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        state = self._whole_state()
        if not all(
            isinstance(value, Tensor) or not arrays.tensors_in(value) for value in state.computed.values()
        ):
            return read(list(self._tensors(state)))
        computed = {name: value for name, value in state.computed.items() if isinstance(value, Tensor)}
        return read(list(state.live)) | arrays.copy_to_host(computed)

    def _whole_state(self) -> saving.StateDict:
        state = saving.read(self._root)
        if any(map(arrays.is_sharded, arrays.tensors_in(state.computed))):
            raise PolytrainError(
                f'The model\'s state_dict computes {listing(state.computed)} from whole weights. Use strategy="ddp".'
            )
        return state

    def read(self, device: torch.device) -> dict[str, Any]:
        """What a checkpoint holds beside `tensors`."""
        state = self._whole_state()
        tensors = self._tensors(state)
        shapes = self._buffer_shapes(tensors)
        grown = self._grown | {name for name in shapes if shapes[name] != self._first_shapes.get(name)}
        saved = extra_state.read(self._root, "", device)
        if grown or loading.is_customised(self._root):
            saved[STATE_DICT] = {
                "computed": {
                    name: stored_values.encode(value, {}, device) for name, value in state.computed.items()
                },
                "left out": [name for name in tensors if name not in state.live],
                "metadata": state.metadata,
                "grown": sorted(grown),
            }
        return saved

    def loads_itself(self, names: Collection[str], saved: Mapping[str, Any]) -> bool:
        has_grown = bool(saved.get(STATE_DICT, {}).get("grown"))
        return has_grown or loading.is_customised(self._root) or loading.has_empty_buffer(self._root, names)

    def load(
        self,
        values: Mapping[str, np.ndarray | Tensor],
        saved: Mapping[str, Any],
        device: torch.device,
        check: Callable[[LoadReport], None],
    ) -> LoadReport:
        """`saved` is what `read` gave, if the weights are a run's. If `check` raises, nothing has changed."""
        now, stored = saving.read(self._root), saved.get(STATE_DICT, {})
        held, others = now.live | now.left_out, dict(saved.get(OTHER_VALUES, {}))
        state = {name: _as_tensor(value, held.get(name)) for name, value in values.items()}
        # The model has left these out or converted them, so its loading does not expect them as they are.
        raw = {
            name: state.pop(name)
            for name in stored.get("left out", ())
            if name in state and name in now.left_out
        }
        metadata = stored.get("metadata", others.pop(METADATA, {} if OTHER_VALUES in saved else now.metadata))
        state |= arrays.nested_from_host(others) | extra_state.as_state_dict(self._root, saved, device)
        for name, value in stored.get("computed", {}).items():
            state[name] = stored_values.decode(value, {}, device)
        with loading.undone_on_error(self._root):
            extra_state.write_buffers(self._root, "", saved, device)
            report = loading.load(self._root, state, metadata, stored.get("grown", ()))
            for name, value in raw.items():
                if value.shape == held[name].shape:
                    arrays.fill(held[name].detach(), value)
                    report.loaded.extend([name] * (name not in report.loaded))
                else:
                    report.mismatched[name] = tuple(value.shape), tuple(held[name].shape)
            report = _without_needless(report, now, others.keys())
            check(report)
        self._grown.update(stored.get("grown", ()))
        for module in self._root.modules():
            for key, buffer in module._buffers.items():
                if buffer is not None and buffer.is_cpu and device.type != "cpu":
                    module._buffers[key] = buffer.to(device)
        return report


def state_to_load(saved: ExtraState | None, others: Mapping[str, Any], rename: Rename) -> ExtraState:
    if saved is None:
        values = {rename(name): value for name, value in others.items() if name != METADATA}
        return {OTHER_VALUES: values | {METADATA: moved_paths(others.get(METADATA, {}), rename)}}
    state = {
        rename(key.lstrip(".")) or ".": value
        for key, value in saved.items()
        if key != STATE_DICT and not key.startswith(LOSS_PREFIX)
    }
    if stored := saved.get(STATE_DICT):
        state[STATE_DICT] = {
            "computed": {rename(name): value for name, value in stored["computed"].items()},
            "metadata": moved_paths(stored["metadata"], rename),
            **{key: list(map(rename, stored[key])) for key in ("left out", "grown")},
        }
    return state


def _as_tensor(value: np.ndarray | Tensor, like: Tensor | None) -> Tensor:
    """Half precision was widened on its way to NumPy."""
    if isinstance(value, Tensor):
        return value
    tensor = torch.from_numpy(np.require(value, requirements=["C", "W"]))
    return (
        tensor.to(like.dtype)
        if like is not None and like.is_floating_point() and tensor.is_floating_point()
        else tensor
    )


def _without_needless(report: LoadReport, state: saving.StateDict, not_weights: Collection[str]) -> LoadReport:
    """No weight is missing that is shared with a loaded one, or that the model does not save itself."""
    tensors = state.live | state.left_out
    loaded = {id(tensors[name]) for name in report.loaded if name in tensors}
    unsaved = () if arrays.tensors_in(state.computed) else state.left_out
    missing = [
        name
        for name in report.missing
        if name not in unsaved
        and not name.endswith((saving.EXTRA_STATE, "num_batches_tracked"))
        and name not in state.sparse
        and id(tensors.get(name)) not in loaded
    ]
    unexpected = [name for name in report.unexpected if name not in not_weights and name not in state.computed]
    return LoadReport(report.loaded, missing, unexpected, report.mismatched)
