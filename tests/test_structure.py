"""The rules of docs/architecture.md that `lint-imports` cannot see."""

import ast
import re
from collections import Counter
from graphlib import CycleError, TopologicalSorter

import pytest

from polytrain.utils.origins import PACKAGES
from tests.support.places import REPOSITORY

SOURCES = {
    path.relative_to(REPOSITORY).as_posix(): path.read_text()
    for package in PACKAGES
    for path in sorted((REPOSITORY / package).rglob("*.py"))
}
FRAMEWORK = re.compile(
    r"(torch|torchvision|torchmetrics|torchdata|timm|transformers|peft|tensorflow|keras|polytrain_(torch|tf|keras))(\.[\w.]*)?"
)
FRAMEWORKS_MEMBERS = {
    *("requires_grad", "param_groups", "named_parameters", "named_modules", "detach", "is_cuda", "peft_config"),
    *("trainable_variables", "trainable_weights", "assign_add", "_keras_mask", "update_state", "element_spec"),
}
ONLY_NAMES = {
    ("polytrain/backends.py", "torch"),  # the default backend
    ("polytrain/integrations/trackers/clearml.py", "tensorflow"),  # one of ClearML's options
    *(("polytrain/utils/origins.py", package) for package in PACKAGES),
}


def ways_to_a_framework(source):
    """Imports of a framework, its name as a string to look it up by, and members that only its objects have."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(module=name) | ast.Constant(value=str(name)):
                names = [name]
            case ast.Attribute(attr=name) if name in FRAMEWORKS_MEMBERS:
                names = [name]
            case _:
                continue
        yield from (name for name in names if FRAMEWORK.fullmatch(name) or name in FRAMEWORKS_MEMBERS)


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n    import torch.nn",
        "if TYPE_CHECKING:\n    from polytrain_keras.models import KerasModel",
        "sys.modules.get('keras')",
        "import_module(f'polytrain_tf.{name}')",
        "type(x).__module__.startswith('torch.')",
        "hasattr(optimizer, 'param_groups')",
        "weight.requires_grad",
    ],
)
def test_each_way_to_a_framework_is_seen(source):
    assert list(ways_to_a_framework(source))


def test_core_reaches_no_framework():
    core = {path: source for path, source in SOURCES.items() if path.startswith("polytrain/")}
    found = {(path, name) for path, source in core.items() for name in ways_to_a_framework(source)}
    assert found - ONLY_NAMES == set()


def test_only_the_migration_knows_of_a_release():
    knowing = [
        path for path, source in SOURCES.items() if re.search(r"\b0\.[12]\.0\b|(?i:earlier release)", source)
    ]
    assert knowing
    assert [path for path in knowing if not path.startswith("polytrain/migration/")] == []


def test_no_folder_has_over_16_modules():
    sizes = Counter(path.rpartition("/")[0] for path in SOURCES)
    assert {folder: size for folder, size in sizes.items() if size > 16} == {}


def test_no_imports_go_in_a_circle_even_for_types():
    graph = pytest.importorskip("grimp").build_graph(*PACKAGES, cache_dir=None)
    # The package itself only lists the public names, for type checkers.
    imports = {
        module: graph.find_modules_directly_imported_by(module) for module in graph.modules - {"polytrain"}
    }
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))
