"""Bounds on a spec, far above real use, that keep checking it quick. docs/language.md states them."""

SPEC_CHARACTERS = 1 << 16
NAME_CHARACTERS = 100
NESTING = 100  # of expressions, calls and aliases
OPERATIONS = 20_000  # in a format, once its calls are expanded
FILE_OPERATIONS = 60_000  # in all the formats of a file
BRACES = 16  # around a statement
LOOPS = 8  # around an expression, those of the fns that it is called from included
TURNS = 1 << 16  # of a loop, times those of the loops around it
REPEATED_OPERATIONS = 1 << 22  # in a format, each counted once for every turn that it is part of
LINKS = 32  # in a chain
PARTS = 64  # of a `split`
RANGES = 64  # of columns, side by side
RECORD_NESTING = 8
BLOCK_SIDE = 1 << 20  # also bounds `hadamard`, `pos`, `split` and a range's end
CODE_BITS = 16  # of the type in `code` and `value`
LAYOUT_AXES = 32
LAYOUT_TILE = 1 << 20
ARRAY_AXES = 8
ARRAY_VALUES = 1 << 23
PROBLEMS = 20  # reported at once
