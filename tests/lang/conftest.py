import pytest

from qdsl.lang import listings, loading
from qdsl.lang.diagnostics import SpecText
from qdsl.lang.scopes import Library


@pytest.fixture
def use_library(monkeypatch):
    """Replaces the library with files of the test's own."""

    def use(**texts):
        library = Library(SpecText(f"specs/{name}.qdsl", text) for name, text in texts.items())
        for module in (listings, loading):
            monkeypatch.setattr(module, "library", lambda: library)

    return use
