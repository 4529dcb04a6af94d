"""The shape of the package: its circles of imports, and its names."""

import ast
from collections import defaultdict
from pathlib import Path

import grimp

PACKAGE = Path(__file__).parents[1] / "qdsl"


def circles(graph):
    """The sets of modules that all reach each other."""
    reached = {module: graph.find_upstream_modules(module) for module in graph.modules}
    found = ({module, *(other for other in reached[module] if module in reached[other])} for module in reached)
    return {frozenset(circle) for circle in found if len(circle) > 1}


def test_no_circle_of_imports_has_more_than_three_files():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("qdsl", exclude_type_checking_imports=False, cache_dir=None)
    assert graph.direct_import_exists(importer="qdsl.cli.fuzz", imported="qdsl.verify.sessions")
    assert graph.direct_import_exists(importer="qdsl", imported="qdsl.api.formats")
    assert [sorted(circle) for circle in circles(graph) if len(circle) > 3] == []


def test_no_two_public_classes_have_one_name():
    files = defaultdict(list)
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files[node.name].append(str(path.relative_to(PACKAGE)))
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
