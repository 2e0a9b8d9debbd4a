"""Sees each operation of a call as it goes to the device, while the call runs eagerly or is captured."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from polytrain.step.graphs.guard import Trace
from polytrain.step.graphs.python_state import Framework, checksum
from polytrain.utils import origins
from polytrain.utils.tree import Tree
from polytrain_torch import arrays

_aten = torch.ops.aten
# Each of these takes a tensor in place of its second operand.
_ARITHMETIC = {
    _aten.add: torch.add,
    _aten.sub: torch.sub,
    _aten.rsub: torch.rsub,
    _aten.mul: torch.mul,
    _aten.div: torch.div,
    _aten.pow: torch.pow,
}
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_ALLOCATING = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)


def _summary(value: Tensor | torch.Generator) -> Hashable:
    if not isinstance(value, Tensor):
        return _content(value.get_state())
    if not _has_storage(value):
        return value.device, value.requires_grad
    # The version tells of a change to a tensor that is too large to compare.
    content = value.is_cpu and (_content(value) or value.is_inference() or value._version)
    return value.data_ptr(), value.shape, value.stride(), value.requires_grad, len(_hooks(value)), content


def _hooks(value: Tensor | torch.Generator) -> list[object]:
    found = (value._backward_hooks, value._post_accumulate_grad_hooks) if isinstance(value, Tensor) else ()
    return [hooks for hooks in found if hooks is not None]


FRAMEWORK = Framework(
    ("torch", "keras", *origins.PACKAGES),
    (Tensor, torch._C.Generator),
    _summary,
    _hooks,
)
SHARED_BY_MODULES = [
    ("torch.nn.functional", torch.nn.functional),
    *((name, hooks) for name, hooks in vars(torch.nn.modules.module).items() if name.startswith("_global_")),
]


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and arrays.is_dense(tensor) and not tensor.is_nested


def _content(tensor: Tensor) -> Hashable:
    return checksum(arrays.for_numpy(tensor.detach()).numpy(force=True))


def _takes_number(func: OpOverload, args: Tree) -> bool:
    if func.overloadpacket not in _ARITHMETIC or len(args) != 2 or type(args[1]) not in (int, float):
        return False
    return isinstance(args[0], Tensor) and args[0].is_floating_point() and not args[0].is_cpu


def _wait_in(func: OpOverload, args: Tree, kwargs: Mapping[str, Tree]) -> str | None:
    """Why this operation makes the host wait for the device, if it does."""
    operands = arrays.tensors_in(args)
    if func is _aten._to_copy.default or func is _aten.copy_.default:
        places = {tensor.device.type for tensor in operands} | {kwargs.get("device", operands[0].device).type}
        return "copies between the host and the device" if len(places) > 1 else None
    if all(tensor.is_cpu for tensor in operands):
        return None
    if func is _aten.lift_fresh.default:
        return "makes a tensor from host data, where ops.asarray would keep it on the device"
    if func.overloadpacket in _INDEXING:
        indices = arrays.tensors_in(args[1])
        if any(index.is_cpu for index in indices):
            return "copies its indices from the host"
        has_mask = func.overloadpacket is _aten.index and any(index.dtype == torch.bool for index in indices)
        return "with a mask gives a shape that depends on the data" if has_mask else None
    if torch.Tag.data_dependent_output in func.tags:
        return "reads a value to the host, as .item() and a branch on a tensor do"
    if torch.Tag.dynamic_output_shape in func.tags and not kwargs.get("output_size"):
        return "gives a shape that depends on the data"
    return None


class Tracer(TorchDispatchMode):
    """Describes a tensor by the operation that made its memory, or else by that memory itself."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self._operations: list[Hashable] = []
        self._numbers: dict[int, float] = {}
        self._is_complete, self._draws_on_host = True, False
        # A weak reference keeps no memory, but no other storage takes its place.
        self._origins: dict[StorageWeakRef, Hashable] = {
            StorageWeakRef(tensor.untyped_storage()): ("input", number) for number, tensor in enumerate(inputs)
        }
        self._unwritten: set[StorageWeakRef] = set()

    def result(self) -> Trace:
        return Trace(self._operations, self._numbers, self._is_complete, self._draws_on_host)

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Tree = (), kwargs: Tree = None) -> Tree:
        kwargs, place = kwargs or {}, len(self._operations)
        self._is_complete &= _wait_in(func, args, kwargs) is None
        if takes_number := _takes_number(func, args):
            self._numbers[place] = args[1]
        operands = tree_leaves((args[:1] if takes_number else args, kwargs))
        self._operations.append((func, *kwargs, *map(self._describe, operands)))
        result = func(*args, **kwargs)
        outputs = arrays.tensors_in(result)
        self._draws_on_host |= torch.Tag.nondeterministic_seeded in func.tags and outputs[0].is_cpu
        self._note_memory(func, _storages(arrays.tensors_in(operands)), _storages(outputs), place)
        return result

    def _describe(self, operand: object) -> Hashable:
        if not isinstance(operand, Tensor):
            # An object, such as the profiler's record, may be new in each call.
            return repr(type(operand) if isinstance(operand, torch.ScriptObject) else operand)
        self._is_complete &= _has_storage(operand)
        if not _has_storage(operand) or not operand.numel():
            return operand.shape
        storage = StorageWeakRef(operand.untyped_storage())
        if (origin := self._origins.get(storage)) is None:
            origin = _content(operand) if operand.is_cpu else (storage, operand.data_ptr())
        return origin, operand.storage_offset(), operand.shape, operand.stride(), operand.dtype

    def _note_memory(
        self, func: OpOverload, used: list[StorageWeakRef], made: list[StorageWeakRef], place: int
    ) -> None:
        new = [storage for storage in made if storage not in used]
        self._origins |= {storage: (place, number) for number, storage in enumerate(new)}
        if func.overloadpacket in _ALLOCATING:
            self._unwritten.update(new)
        elif func._schema.is_mutable:
            self._unwritten.difference_update(used)
        elif new and not self._unwritten.isdisjoint(used):
            # A kernel that torch does not know of, such as one of Triton's, has filled it.
            self._is_complete = False


def _storages(tensors: list[Tensor]) -> list[StorageWeakRef]:
    return [
        StorageWeakRef(tensor.untyped_storage())
        for tensor in tensors
        if _has_storage(tensor) and tensor.numel()
    ]


class Capturing(TorchDispatchMode):
    """Reads the numbers at some places of the trace from `inputs`, and stops a wait before it spoils the capture."""

    def __init__(self, inputs: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._inputs, self._place = inputs, -1
        self.taken: set[int] = set()

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Tree = (), kwargs: Tree = None) -> Tree:
        kwargs, self._place = kwargs or {}, self._place + 1
        if cause := _wait_in(func, args, kwargs):
            raise RuntimeError(f"{func.overloadpacket} {cause}")
        if self._place not in self._inputs or not _takes_number(func, args):
            return func(*args, **kwargs)
        self.taken.add(self._place)
        # A kernel takes a number in float32 or more, whatever its tensor's type.
        wide = arrays.widened(args[0])
        number = self._inputs[self._place].to(wide.dtype)
        return _ARITHMETIC[func.overloadpacket](wide, number, **kwargs).to(args[0].dtype)
