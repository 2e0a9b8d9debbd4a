"""torch's part in splitting the model's calls, as `polytrain.step.whole_batch.replica.Replica` describes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from polytrain.data.loading.frameworks import RandomSource, Sources
from polytrain.errors import PolytrainError
from polytrain.nn.layers import BatchNorm
from polytrain.nn.twins import Built
from polytrain.step.program import Program
from polytrain.step.rollback import weights_of
from polytrain.step.whole_batch.intercepting import Interception
from polytrain.step.whole_batch.pieces import BY_PARTS
from polytrain.step.whole_batch.replica import Form, PartCall, Replay
from polytrain.step.whole_batch.rows import are_close
from polytrain.utils.tree import Tree
from polytrain_keras import with_mask_of
from polytrain_keras.replica import ReplicaWithMasks, layer_calls
from polytrain_torch import arrays
from polytrain_torch.step import second_pass
from polytrain_torch.user_objects import OBJECTS

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class ReplicaCallbacks(NamedTuple):
    """What the strategy does for its replica."""

    gather: Callable[[Tree], list[Tree]]
    summed: Callable[[Tensor], Tensor]
    part_scope: Callable[[Any, bool], AbstractContextManager[object]]
    """Surrounds each part's call. It is given the call's key, or None if that is made again, and whether it counts."""
    is_fatal: Callable[[Exception], bool]
    is_sharded: bool


class TorchReplica(ReplicaWithMasks):
    keeps_first = True

    def __init__(
        self, program: Program, built: Built, device: torch.device, index: int, links: ReplicaCallbacks
    ) -> None:
        self.index, self._program, self._built, self._device, self._links = index, program, built, device, links
        self._keras = layer_calls(built)
        self._compiled: dict[object, Callable[..., Tree]] = {}
        self._interception = Interception({}, "forward")
        self.takes_pieces = False
        self._weights: list[Tensor] = []
        self._repeated: set[object] = set()
        """The calls whose second pass has been seen to give what the first did."""

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        root = self._built.root
        if self._keras is None:
            self._interception = Interception(dict(root.named_modules()), "forward")
            self.takes_pieces = self._interception.covers(root) and not root._forward_pre_hooks
        else:
            self._interception = Interception(self._keras.layers(self._program.parts), "__call__")
        with self._interception.installed():
            yield

    def random_sources(self) -> Sources:
        sources = dict(OBJECTS.global_generators())
        if self._device.type != "cpu":
            api = getattr(torch, self._device.type)
            state, set_state = (
                partial(call, device=self._device) for call in (api.get_rng_state, api.set_rng_state)
            )
            sources["device"] = RandomSource(state, set_state, api.manual_seed)
        return sources

    def mode_of(self, module: Module) -> object:
        if self._keras is not None:
            return self._built.phase, self._keras.mode()
        parts = list(module.modules())
        hooks = sum(len(getattr(part, name)) for part in parts for name in _HOOKS)
        return self._built.phase, sum(part.training for part in parts), hooks

    def ignored(self, module: Module) -> set[int]:
        return weights_of(module) | {id(part._buffers) for part in _norms(module)}

    def exchange(
        self, forms: list[list[Form]], sizes: Sequence[Sequence[int]], rows: int | None
    ) -> list[list[list[Form]]]:
        return self._links.gather(forms)

    def summed(self, x: Tensor) -> Tensor:
        return self._links.summed(x)

    def is_fatal(self, error: Exception) -> bool:
        return self._links.is_fatal(error)

    def agree(self, verdict: bool) -> bool:
        return all(self._links.gather(verdict))

    def can_split(self) -> bool:
        return not (torch._C._are_functorch_transforms_active() or torch.compiler.is_compiling())

    def copied(self, x: Tensor) -> Tensor:
        return with_mask_of(x, x.detach().clone()) if isinstance(x, Tensor) else x

    def replay(self, module: Module) -> Replay:
        if self._keras is not None:
            return partial(self._on_keras, self._keras.replay(module))
        parts = [part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule)]
        copied = _HOOKS if self._links.is_sharded else (*_HOOKS, "_parameters")
        states = [
            vars(part)
            | {name: getattr(part, name).copy() for name in copied}
            | {"_buffers": _cloned(part._buffers)}
            for part in parts
        ]
        flags = {weight: weight.requires_grad for weight in module.parameters() if not self._links.is_sharded}

        @contextmanager
        def replayed() -> Iterator[None]:
            now = [dict(vars(part)) for part in parts]
            changed = [weight for weight, flag in flags.items() if weight.requires_grad != flag]
            try:
                _set(parts, [state | {"_buffers": _cloned(state["_buffers"])} for state in states])
                _toggle(changed)
                yield
            finally:
                _set(parts, now)
                _toggle(changed)

        return replayed

    @contextmanager
    def _on_keras(self, replayed: Callable[..., Any], training: bool | None = None) -> Iterator[Any]:
        model: Any = self._built
        with model.on_device(), model.mixed(self._program.precision.half_type), replayed(training) as more:
            yield more

    @contextmanager
    def trying(self, module: Module, training: bool | None, gradients: bool) -> Iterator[Callable[[], bool]]:
        # FSDP would wait for the backward pass.
        is_recording = torch.is_grad_enabled() and not self._links.is_sharded
        has_gradients = (gradients and is_recording) or self._program.whole_batch.needs_gradients
        modes = {part: part.training for part in module.modules()} if training is not None else {}
        statistics = [(part, part._buffers) for part in _norms(module)]
        scope = self._keras and self._on_keras(self._keras.replay(module), training)
        try:
            for part, buffers in statistics:
                vars(part)["_buffers"] = _cloned(buffers)
            for part in modes:
                part.training = bool(training)
            with torch.set_grad_enabled(has_gradients), scope or nullcontext(bool) as more:
                yield more
        finally:
            for part, buffers in statistics:
                vars(part)["_buffers"] = buffers
            for part, mode in modes.items():
                part.training = mode
            # Autocast would go on using the weights that it has cast without a gradient.
            torch.clear_autocast_cache()

    def prepared(self, method: Callable[..., Tree]) -> Callable[..., Tree]:
        if self._program.compile is not True or self._links.is_sharded:
            return method
        compiled = self._compiled.setdefault(method, torch.compile(method))

        def call(*args: Tree, **kwargs: Tree) -> Tree:
            # The compiler would trace the interception too.
            with self._interception.installed(False):
                return compiled(*args, **kwargs)

        return call

    def run(
        self, module: Module, call: PartCall, leaves: list[Tree], key: Any, valid: bool, replay: Replay | None
    ) -> Tree:
        calls = count()
        first: list[Tensor] = []
        is_compared = replay is not None and key not in self._repeated

        def part(*given: Tree) -> Tree:
            is_again = next(calls) > 0
            with (
                replay() if replay and is_again else nullcontext(),
                self._links.part_scope(None if is_again else key, valid),
            ):
                outputs = call(list(given))
            if is_compared and not is_again:
                first.extend(leaf.detach().clone() for leaf in arrays.tensors_in(outputs))
            elif is_compared:
                self._require_same(key, arrays.tensors_in(outputs), first)
            return outputs

        if not torch.is_grad_enabled():
            return part(*leaves)
        if replay is None:
            since, outputs = second_pass.clock(), part(*leaves)
            self._weights = self._only_weights(module, outputs, since)
            return outputs
        # The caller may go on to change the whole in place.
        copies = [with_mask_of(leaf, leaf.clone()) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if self._weights and not any(getattr(leaf, "requires_grad", False) for leaf in leaves):
            return second_pass.run(partial(part, *copies), self._weights, self._device)
        # FSDP must see each of its blocks end.
        with set_checkpoint_early_stop(not (self._links.is_sharded or is_compared)):
            return checkpoint(part, *copies, use_reentrant=False, preserve_rng_state=False)

    def _require_same(self, key: object, again: list[Tensor], first: list[Tensor]) -> None:
        if not are_close(again, first, self._program.precision):
            raise PolytrainError(
                "Accumulation calls the model again in the backward pass, and there it gave other outputs. The loss may "
                f"have changed its weights since the call, as adversarial training does. {BY_PARTS}"
            )
        self._repeated.add(key)

    def _only_weights(self, module: Module, outputs: Tree, since: int) -> list[Tensor]:
        """The module's, if its first part has used all of them and nothing else. The others then need no first graph."""
        # In evaluation mode, torch's attention takes another path where it sees no gradient.
        is_plain = (
            module.training and self._keras is None and not (self._links.is_sharded or self._program.compile)
        )
        weights: list[Tensor] = [weight for weight in module.parameters() if is_plain and weight.requires_grad]
        is_detached = any(
            leaf.is_floating_point() and not leaf.requires_grad for leaf in arrays.tensors_in(outputs)
        )
        if not weights or is_detached or any(weight._backward_hooks for weight in weights):
            return []
        return weights if second_pass.weights_behind(outputs, since) == set(map(id, weights)) else []


def _norms(module: Module) -> list[Module]:
    return [part for part in module.modules() if isinstance(part, (_NormBase, BatchNorm))]


def _cloned(buffers: Mapping[str, Tensor | None]) -> dict[str, Tensor | None]:
    return {name: None if buffer is None else buffer.clone() for name, buffer in buffers.items()}


def _set(modules: list[Module], states: list[dict[str, object]]) -> None:
    for module, state in zip(modules, states, strict=True):
        vars(module).clear()
        vars(module).update(state)


def _toggle(weights: list[torch.nn.Parameter]) -> None:
    for weight in weights:
        weight.requires_grad_(not weight.requires_grad)
