"""The weights of a `torch.nn.Module` and its loss, as the module's own `state_dict` and `load_state_dict` see them."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from polytrain.errors import PolytrainError, listing
from polytrain.native.loss_weights import Held
from polytrain.native.weights import Arrays, ExtraState, LoadReport, Rename, ReportCheck, moved_paths
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import LOSS_PREFIX
from polytrain_torch import arrays, stored_values
from polytrain_torch.native import adapters, buffers, extra_state, state_dict
from polytrain_torch.native.base import ModelOnTorch
from polytrain_torch.native.loss_parts import LossParts
from polytrain_torch.native.state_dict import StateDict
from polytrain_torch.state_dicts import METADATA

_STATE_DICT = "state_dict"
"""In a run's extra state, what the model's `state_dict` does beside listing tensors."""
_OTHER_VALUES = "other values"
"""In place of that, the values of any other source that are no arrays, such as the `_extra_state` of a torch file."""


class StoredModule(ModelOnTorch):
    """A checkpoint holds the live tensors, which an exact resume needs, and beside them what `state_dict` computes."""

    def __init__(self, root: Module) -> None:
        super().__init__(root)
        self._loss = LossParts(root)
        self._trained: set[str] = set()
        self._grown: set[str] = set()
        self._first_shapes = self._buffer_shapes()

    def take_loss(self, held: list[Held], functions: list[Held], optimizer: object) -> None:
        self._loss = LossParts(self.root, held, optimizer)

    def current_tensors(self) -> dict[str, Tensor]:
        return self._saved_tensors() | self._loss.parameters

    def _saved_tensors(self, state: StateDict | None = None) -> dict[str, Tensor]:
        """What `state_dict` only drops, as it may a frozen backbone, is not saved unless it is trained."""
        state = state or state_dict.read(self.root)
        self._trained |= {name for name, tensor in state.left_out.items() if tensor.requires_grad}
        is_converted = bool(arrays.tensors_in(state.computed))
        return state.live | {
            name: tensor for name, tensor in state.left_out.items() if is_converted or name in self._trained
        }

    def _buffer_shapes(self, state: StateDict | None = None) -> dict[str, torch.Size]:
        tensors = self._saved_tensors(state).items()
        return {
            name: tensor.shape
            for name, tensor in tensors
            if not (isinstance(tensor, Parameter) or is_lazy(tensor))
        }

    def _whole_state(self) -> StateDict:
        state = state_dict.read(self.root)
        if any(map(arrays.is_sharded, arrays.tensors_in(state.computed))):
            raise PolytrainError(
                f'The model\'s state_dict computes {listing(state.computed)} from whole weights. Use strategy="ddp".'
            )
        return state

    def current_weights(self) -> Arrays:
        return arrays.copy_to_host(self._saved_tensors())

    def saved_weights(self, read: Callable[[list[str]], Arrays]) -> Arrays:
        state = self._whole_state()
        computed = {name: value for name, value in state.computed.items() if isinstance(value, Tensor)}
        if len(arrays.tensors_in(state.computed)) > len(computed):  # some are nested, and so have no name
            return read(list(self._saved_tensors(state)))
        return read(list(state.live)) | arrays.copy_to_host(computed)

    def extra_state(self) -> dict[str, Tree]:
        state = self._whole_state()
        shapes = self._buffer_shapes(state)
        grown = self._grown | {name for name in shapes if shapes[name] != self._first_shapes.get(name)}
        saved = extra_state.read(self.root, "", self.device)
        if grown or state_dict.is_customised(self.root):
            computed = state.computed.items()
            saved[_STATE_DICT] = {
                "computed": {name: stored_values.encode(value, {}, self.device) for name, value in computed},
                "left out": [name for name in self._saved_tensors(state) if name not in state.live],
                "metadata": state.metadata,
                "grown": sorted(grown),
            }
        return saved | self._loss.changed_state(self.device)

    def set_extra_state(self, saved: ExtraState) -> bool:
        extra_state.write(self.root, "", saved, self.device)
        self._loss.set_state(saved, self.device)
        return False

    def state_to_load(self, saved: ExtraState | None, others: Mapping[str, Tree], rename: Rename) -> ExtraState:
        if saved is None:
            values = {rename(name): value for name, value in others.items() if name != METADATA}
            return {_OTHER_VALUES: values | {METADATA: moved_paths(others.get(METADATA, {}), rename)}}
        state = {
            rename(key.lstrip(".")) or ".": value
            for key, value in saved.items()
            if key != _STATE_DICT and not key.startswith(LOSS_PREFIX)
        }
        if stored := saved.get(_STATE_DICT):
            state[_STATE_DICT] = {
                "computed": {rename(name): value for name, value in stored["computed"].items()},
                "metadata": moved_paths(stored["metadata"], rename),
                **{key: list(map(rename, stored[key])) for key in ("left out", "grown")},
            }
        return state

    def loads_itself(self, names: Collection[str], saved: ExtraState) -> bool:
        has_grown = bool(saved.get(_STATE_DICT, {}).get("grown"))
        return has_grown or state_dict.is_customised(self.root) or state_dict.has_empty_buffer(self.root, names)

    def load(
        self, values: Arrays, saved: ExtraState, check: ReportCheck, set_already: Collection[str] = ()
    ) -> LoadReport:
        """Through `load_state_dict`, which is given copies of the weights that are `set_already`, as shards are."""
        root, device = self.root, self.device
        now, stored = state_dict.read(root), saved.get(_STATE_DICT, {})
        held, others = now.live | now.left_out, dict(saved.get(_OTHER_VALUES, {}))
        state = {name: _as_tensor(value, held.get(name)) for name, value in values.items()}
        state |= {name: held[name].detach().clone() for name in set_already}
        # The model has left these out or converted them, so its loading does not expect them as they are.
        raw = {
            name: state.pop(name)
            for name in stored.get("left out", ())
            if name in state and name in now.left_out
        }
        metadata = stored.get("metadata", others.pop(METADATA, {} if _OTHER_VALUES in saved else now.metadata))
        state |= arrays.nested_from_host(others) | extra_state.as_state_dict(root, saved, device)
        state |= {
            name: stored_values.decode(value, {}, device) for name, value in stored.get("computed", {}).items()
        }
        with buffers.undone_on_error(root):
            extra_state.write_buffers(root, "", saved, device)
            report = state_dict.load(root, state, metadata, stored.get("grown", ()))
            for name, value in raw.items():
                if value.shape == held[name].shape:
                    arrays.fill(held[name].detach(), value)
                    report.loaded.extend([name] * (name not in report.loaded))
                else:
                    report.mismatched[name] = tuple(value.shape), tuple(held[name].shape)
            check(report := _without_needless(report, now, others.keys()))
        self._grown.update(stored.get("grown", ()))
        for module in root.modules() if device.type != "cpu" else ():
            for key, buffer in module._buffers.items():
                if buffer is not None and buffer.is_cpu:
                    module._buffers[key] = buffer.to(device)
        self._loss.set_state(saved, device)
        return report

    def adapter(self) -> adapters.ActiveAdapter | None:
        return adapters.active(self.root, self._saved_tensors())

    def has_adapters(self) -> bool:
        return any("peft_config" in vars(module) for module in self.root.modules())


def _as_tensor(value: np.ndarray, like: Tensor | None) -> Tensor:
    """Half precision was widened on its way to NumPy."""
    tensor = torch.from_numpy(np.require(value, requirements=["C", "W"]))
    if like is not None and like.is_floating_point() and tensor.is_floating_point():
        return tensor.to(like.dtype)
    return tensor


def _without_needless(report: LoadReport, state: StateDict, not_weights: Collection[str]) -> LoadReport:
    """No weight is missing that is shared with a loaded one, or that the model does not save itself."""
    tensors = state.live | state.left_out
    loaded = {id(tensors[name]) for name in report.loaded if name in tensors}
    unsaved = {*state.sparse, *(() if arrays.tensors_in(state.computed) else state.left_out)}
    missing = [
        name
        for name in report.missing
        if name not in unsaved
        and not name.endswith((state_dict.EXTRA_STATE, "num_batches_tracked"))
        and id(tensors.get(name)) not in loaded
    ]
    unexpected = [name for name in report.unexpected if name not in not_weights and name not in state.computed]
    return LoadReport(report.loaded, missing, unexpected, report.mismatched)
