"""Finds where ptxas overwrites the operands of a wgmma that may still be reading them.

It keeps them only as far as it can follow the source's control flow, and does not say when it cannot.
"""

import re

_INSTRUCTION = re.compile(r"(?:/\*\w+\*/)?\s*(@!?\w+ )?\s*([A-Z][\w.]*) ?([^;]*);")
_LABEL = re.compile(r"(\.L_x_\d+):")


def overwritten_operands(code):
    """The instructions of a kernel's disassembly that do so on some path."""
    instructions, labels = [], {}
    for line in map(str.strip, code.splitlines()):
        if found := _LABEL.match(line):
            labels[found[1]] = len(instructions)
        elif found := _INSTRUCTION.match(line):
            instructions.append(found.groups())
    faults, seen, ahead = set(), set(), [(0, (frozenset(),))]
    while ahead:
        number, groups = state = ahead.pop()  # the registers of each group in flight, and of the open one
        if state in seen:
            continue
        seen.add(state)
        guard, name, arguments = instructions[number]
        if "GMMA" in name:
            groups = (*groups[:-1], groups[-1] | _span(arguments.split(", ")[1], 4))
            groups = (*groups, frozenset())[-8:] if "gsb0" in arguments else groups
        elif name == "WARPGROUP.DEPBAR.LE":
            groups = groups[-1 - int(arguments.split(", ")[1], 16) :]
        elif any(_written(name, arguments) & group for group in groups):
            faults.add(f"{number}: {name} {arguments}")
        if name.startswith("BRA"):
            ahead.append((labels[re.search(r"\.L_x_\d+", arguments)[0]], groups))
        if guard or "," in arguments or not name.startswith(("BRA", "EXIT", "RET")):
            ahead.append((number + 1, groups))
    return sorted(faults)


def _written(name, arguments):
    first = next((each for each in arguments.split(", ") if not re.fullmatch(r"U?P\w", each)), "")
    is_pair = re.search(r"\.64|WIDE|^D[AFM]|^CS2R$", name)
    return _span(first, 4 if ".128" in name else 2 if is_pair else 1) if "SETP" not in name else frozenset()


def _span(register, count):
    found = re.fullmatch(r"R(\d+)", register.strip())
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())
