"""Turns an exported program into a graph of plain data."""

import re
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch.export import ExportedProgram

import polytrain
from polytrain.nn.graph import Graph, Node, Ref, Spec, Untranslatable
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import plain_name
from polytrain_torch import arrays

_MOST_FOLDED = 2**18
_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}
_LIBRARIES = {
    Path(torch.__file__).parent,
    Path(polytrain.__file__).parent,
    *Path(__file__).parents[2].glob("polytrain_*"),
}


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _listed(target: Any, known: Collection[str]) -> str | None:
    """An operator is listed with its overload, or once for all of them."""
    if not isinstance(target, torch._ops.OpOverload):
        return name if (name := f"python.{getattr(target, '__name__', target)}") in known else None
    base = target.overloadpacket.__name__
    base = base if target.namespace == "aten" else f"{target.namespace}.{base}"
    return next((name for name in (f"{base}.{target._overloadname}", base) if name in known), None)


@cache
def _usual_decompositions() -> dict[Any, Any]:
    return torch.export.default_decompositions().materialize()


def decomposed(program: ExportedProgram, known: Collection[str]) -> ExportedProgram:
    """In Core ATen, but for what is `known`. Of the rest, torch's compiler can take more apart."""
    table = {target: rule for target, rule in _usual_decompositions().items() if not _listed(target, known)}
    for _ in range(3):
        program = program.run_decompositions(dict(table))
        unknown = {node.target for node in _needed(program) if not _listed(node.target, known)}
        if not (
            more := {target: decomposition_table[target] for target in unknown & decomposition_table.keys()}
        ):
            break
        table |= more
    return program


def can_translate(target: Any, known: Collection[str]) -> bool:
    return bool(_listed(target, known)) or target in _usual_decompositions() or target in decomposition_table


def _needed(program: ExportedProgram) -> list[fx.Node]:
    """The calls that an output depends on, which leaves out assertions."""
    needed = {program.graph.output_node()}
    for node in reversed(program.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in program.graph.nodes if node in needed and node.op == "call_function"]


def to_graph(
    program: ExportedProgram,
    outputs: Tree,
    holder: torch.nn.Module,
    name_of: Callable[[Tensor], str | None],
    known: Collection[str],
) -> Graph:
    """`outputs` has a `Ref` for each of the program's own. `name_of` gives a saved weight's name."""
    signature, results = program.graph_signature, list(map(_plain, program.graph.output_node().args[0]))
    held = dict(program.constants) | dict(holder.named_parameters(remove_duplicate=False))
    held |= dict(holder.named_buffers(remove_duplicate=False))
    stored = {
        spec.arg.name: held[spec.target] for spec in signature.input_specs if spec.kind.name != "USER_INPUT"
    }
    weights = {key: name for key, tensor in stored.items() if (name := name_of(tensor))}
    constants = {key: tensor for key, tensor in stored.items() if key not in weights}
    nodes = [_node(node, known) for node in _needed(program) if not _folds(node, constants)]
    read = {
        leaf.name for leaf in tree.leaves([results, [node.arguments for node in nodes]]) if type(leaf) is Ref
    }
    graph = Graph(
        [spec.arg.name for spec in signature.input_specs if spec.kind.name == "USER_INPUT"],
        {key: name for key, name in weights.items() if key in read},
        {key: arrays.to_host(tensor) for key, tensor in constants.items() if key in read},
        nodes,
        None,
        {},
    )
    returned = []
    for spec, result in zip(signature.output_specs, results, strict=True):
        if spec.kind.name == "USER_OUTPUT":
            returned.append(result)
        elif spec.kind.name != "USER_INPUT_MUTATION":
            if not (name := name_of(held[spec.target])):
                raise Untranslatable(
                    f"A forward pass changes {_path(spec.target)}, which is not saved with the model and so cannot be "
                    "translated. Register it as a persistent buffer."
                )
            graph.changes[name] = result
    remaining = iter(returned)
    return graph._replace(
        constrained=[
            name_of(held[spec.target]) or ""
            for spec in signature.output_specs
            if spec.kind.name == "PARAMETER_MUTATION"
        ],
        outputs=tree.map_leaves(lambda leaf: next(remaining) if type(leaf) is Ref else leaf, outputs),
    )


@torch.no_grad()
def _folds(node: fx.Node, constants: dict[str, Tensor]) -> bool:
    """A small table that follows from constants is computed now, so that it has torch's own rounding."""
    value, target = node.meta.get("val"), node.target
    is_known = isinstance(target, torch._ops.OpOverload) and all(
        source.name in constants for source in node.all_input_nodes
    )
    if not (
        is_known and isinstance(value, Tensor) and type(value.numel()) is int and value.numel() <= _MOST_FOLDED
    ):
        return False
    if torch.Tag.nondeterministic_seeded in target.tags or "empty" in target.name():
        return False
    arguments, keywords = fx.node.map_arg((node.args, node.kwargs), lambda source: constants[source.name])
    constants[node.name] = target(*arguments, **keywords)
    return True


def _node(node: fx.Node, known: Collection[str]) -> Node:
    stack = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    module, value = _path(stack[-1]) if stack else "", node.meta.get("val")
    frames = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    users_frames = [frame for frame in frames if is_users(frame[0])] or frames[1:]
    line = "{}, line {}".format(*users_frames[-1]) if users_frames else ""
    if (operator := _listed(node.target, known)) is None:
        raise Untranslatable(
            f"{place(module, line)} uses the operator {node.target}, which has no translation. Train it with "
            'backend="torch", or write that part in other operators.'
        )
    arguments = _arguments(node)
    if node.target is torch.ops.aten.clamp.default and not _clamp_passes_bounds():
        operator = "hardtanh"
    if operator == "as_strided":
        arguments += _memory_of(node.args[0].meta["val"])
    if isinstance(value, Tensor):
        result = Spec(
            type_name(value.dtype), tuple(size if type(size) is int else None for size in value.shape)
        )
    return Node(
        node.name, operator, _plain(arguments), result if isinstance(value, Tensor) else None, module, line
    )


@cache
@torch.enable_grad()
def _clamp_passes_bounds() -> bool:
    """Whether a value on a bound gets a gradient, which differs between torch's versions."""
    value = torch.zeros((), requires_grad=True)
    return bool(torch.autograd.grad(value.clamp(0, 1), value)[0])


def _arguments(node: fx.Node) -> tuple[Any, ...]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.args
    return tuple(
        node.args[at] if at < len(node.args) else node.kwargs.get(argument.name, argument.default_value)
        for at, argument in enumerate(node.target._schema.arguments)
        if argument.name not in _PLACEMENT
    )


def _memory_of(tensor: Tensor) -> tuple[list[int] | None, int]:
    """The order of its axes in memory, or None if it has gaps, and where it starts."""
    order = list(tensor.dim_order())
    return order if tensor.permute(order).is_contiguous() else None, int(tensor.storage_offset())


def _plain(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    if isinstance(value, fx.Node):
        return Ref(value.name)
    return type_name(value) if isinstance(value, torch.dtype) else value


def _path(in_holder: str) -> str:
    return plain_name(f"{in_holder}.".partition(".")[2])[:-1]


def is_users(file: str) -> bool:
    return not file.startswith("<") and _LIBRARIES.isdisjoint(Path(file).parents)


def place(module: str, line: str) -> str:
    return (f"The module {module!r}" if module else "The model or its loss") + (f" ({line})" if line else "")
