"""Mistakes in specs. `@` marks the place that the message must point at."""

import pytest

from qdsl.lang import SpecError, parse


def assert_located(text, message, hint):
    """The first line of the one error has the message, and its caret has the hint."""
    with pytest.raises(SpecError) as caught:
        parse(text.replace("@", ""))
    first, _, caret, *notes = str(caught.value).split("\n")
    assert first.startswith(f"<spec>:1:{text.index('@') + 1}: ") and message in first
    assert hint in caret and all(note.startswith("  note:") for note in notes)
