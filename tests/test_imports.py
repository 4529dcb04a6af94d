"""The circles of imports in the package. `make lint` holds its layers."""

import grimp


def circles(graph):
    """The sets of modules that all reach each other."""
    reached = {module: graph.find_upstream_modules(module) for module in graph.modules}
    found = (
        {module, *(other for other in reached[module] if module in reached[other])} for module in reached
    )
    return {frozenset(circle) for circle in found if len(circle) > 1}


def test_no_circle_of_imports_has_more_than_three_files():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("qdsl", exclude_type_checking_imports=False, cache_dir=None)
    assert graph.direct_import_exists(importer="qdsl.cli.fuzz", imported="qdsl.verify.sessions")
    assert graph.direct_import_exists(importer="qdsl", imported="qdsl.api.formats")
    assert [sorted(circle) for circle in circles(graph) if len(circle) > 3] == []
