"""Each operator of the table against torch, in values and gradients."""

from contextlib import suppress
from functools import cache

import numpy as np
import pytest

from polytrain import backends
from polytrain.nn.graph import Spec, Untranslatable, specs_of
from polytrain.nn.verifying import Comparison

torch, tf = pytest.importorskip("torch"), pytest.importorskip("tensorflow")
from polytrain_tf.step.forward_pass import ForwardPass  # noqa: E402
from polytrain_torch.translation import conversion  # noqa: E402
from polytrain_torch.translation.capturing import ExportCapturer  # noqa: E402
from tests.translation.expressions import GROUPS  # noqa: E402

interpreter = backends.adapters()["tf"].interpreter()
pytestmark = pytest.mark.filterwarnings("ignore:Using padding")


@cache
def comparison(group, is_last, dtype):
    """With `is_last`, TensorFlow holds the input channels-last."""
    x = np.random.default_rng(0).normal(size=(2, 6, 5, 4) if is_last else (2, 4, 6, 5)).astype(dtype)
    function = (lambda x: group(x.permute(0, 3, 1, 2).contiguous())) if is_last else group
    capturer = ExportCapturer([], dict)
    if is_last:
        # The rows are left open, so that the graph computes with sizes too.
        with suppress(Untranslatable):
            capturer.graph("group", function, (Spec(dtype, (None, *x.shape[1:])),), interpreter.OPERATORS)
    return Comparison(capturer, interpreter, "group", function, (x,), 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_last", "dtype", "tolerance"), [(True, "float64", 1e-12), (False, "float32", 1e-4)]
)
@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.__name__)
def test_values_and_gradients_are_torchs(group, is_last, dtype, tolerance):
    found = comparison(group, is_last, dtype).differences()
    assert found.outputs < tolerance and all(error < tolerance for error in found.gradients.values())
    assert found.gradients.keys() == {"0"}


@pytest.mark.slow
def test_the_expressions_use_the_whole_table():
    used = set()
    for compared in (comparison(group, True, "float64") for group in GROUPS):
        graph = compared.capturer.graph(
            compared.key, compared.function, specs_of(compared.arguments), interpreter.OPERATORS
        )
        used |= {interpreter.OPERATORS[node.operator] for node in graph.nodes}
    unused = {name for name, rule in interpreter.OPERATORS.items() if rule not in used}
    # Recurrent layers have tests of their own, and the rest is arithmetic on sizes.
    assert {name for name in unused if not name.startswith(("python.", "sym_"))} == {"polytrain.recurrent"}


def test_all_of_core_aten_is_in_the_table_or_is_decomposed():
    packets = [getattr(torch.ops.aten, name) for name in dir(torch.ops.aten) if not name.startswith("__")]
    every = [
        getattr(packet, name)
        for packet in packets
        if hasattr(packet, "overloads")
        for name in packet.overloads()
    ]
    core = [
        overload for overload in every if torch.Tag.core in overload.tags and not overload._schema.is_mutable
    ]
    assert len(core) > 150
    lacking = {
        overload.name() for overload in core if not conversion.can_translate(overload, interpreter.OPERATORS)
    }
    # TensorFlow differentiates by itself, and has no strides to ask for.
    assert {name for name in lacking if "backward" not in name and "::sym_" not in name} == set()


def test_one_graph_serves_any_rows_and_length_and_a_convolutional_network_has_one_transpose():
    torch.manual_seed(0)
    layers = (
        torch.nn.Conv2d(3, 4, 3),
        torch.nn.BatchNorm2d(4),
        torch.nn.ReLU(),
        torch.nn.MaxPool2d(2),
        torch.nn.Conv2d(4, 4, 1),
    )
    model = torch.nn.Sequential(*layers).eval()

    def function(x):
        y = model(x)
        return torch.cat([y * y.mean((2, 3), True).sigmoid(), y], 1).mean((2, 3)) * x.shape[0]

    run = interpreter.GraphRunner(ExportCapturer([model], dict), {}, ForwardPass(), False)
    run("function", function, tf.zeros((2, 3, 8, 8)))
    traced = tf.function(
        lambda x: run("function", function, x), [tf.TensorSpec((None, 3, 8, 8))], autograph=False
    )
    for rows in (1, 5):
        x = torch.randn(rows, 3, 8, 8)
        np.testing.assert_allclose(traced(x.numpy()), function(x).detach(), atol=1e-5)
    moved = [
        operation
        for operation in traced.get_concrete_function().graph.get_operations()
        if operation.type == "Transpose"
    ]
    assert [transpose.inputs[0].op.type for transpose in moved if transpose.inputs[0].op.type != "Const"] == [
        "Placeholder"
    ]
