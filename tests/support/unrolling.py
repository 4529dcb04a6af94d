"""The unrolled text of a spec whose statements each have a line, written from the manual's definition."""

import re
from itertools import accumulate, count

_LOOP = re.compile(r"for (\w+) in range\((\d+)\) \{$")
_SEARCH = re.compile(r" for (\w+) in range\((\d+)\)\)")


def unrolled(text):
    """Each assignment becomes a let of a new name, and each `argmin` a chain of comparisons."""
    lines = [_without_argmin(line.strip()) for line in text.splitlines()]
    return "\n".join(_statements(lines, {}, {}, count()))


def _statements(lines, names, blocks, numbers):
    while lines:
        line, *lines = lines
        if loop := _LOOP.match(line):
            end = _closing(lines)
            for turn in range(int(loop[2])):
                inner = names | {loop[1]: str(turn)}
                yield from _statements(lines[:end], inner, blocks, numbers)
                names.update({name: inner[name] for name in names})
            lines = lines[end + 1 :]
        elif (let := re.match(r"(let )?(\w+)( per \w+)? = (.*)", line)) and let[2] != "decode":
            blocks[let[2]] = let[3] or "" if let[1] else blocks[let[2]]
            value = _renamed(let[4], names)
            names[let[2]] = f"{let[2]}_{next(numbers)}"
            yield f"let {names[let[2]]}{blocks[let[2]]} = {value}"
        elif line.endswith("{"):  # a format, a stage or a range, whose names end with it
            end = _closing(lines)
            yield from (line, *_statements(lines[:end], dict(names), blocks, numbers), "}")
            lines = lines[end + 1 :]
        else:
            yield _renamed(line, names)


def _closing(lines):
    """The line that closes the braces in which these stand."""
    return list(accumulate(line.endswith("{") - (line == "}") for line in lines)).index(-1)


def _renamed(text, names):
    return re.sub(r"\b[a-z]\w*", lambda word: names.get(word[0], word[0]), text)


def _without_argmin(line):
    while (start := line.rfind("argmin(")) >= 0:
        head = _SEARCH.search(line, start)
        turns = [_renamed(line[start + 7 : head.start()], {head[1]: str(n)}) for n in range(int(head[2]))]
        grid = _renamed(line[start + 7 : head.start()], {head[1]: "0"})
        best, least = f"where({grid} < 0, 0, 0)", "inf"
        for turn, value in enumerate(turns):
            best, least = (
                f"where({value} < {least}, {new}, {old})" for new, old in ((turn, best), (value, least))
            )
        line = line[:start] + best + line[head.end() :]
    return line
