"""torch's private names: each still does what qdsl counts on, and no other file uses one."""

import ast
import re
from pathlib import Path

import torch

import qdsl
from qdsl.dispatch import torch_private

PRIVATE = re.compile(r"torch(\.\w+)*\._(?!_)")


def dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_private_names_work_and_stand_in_one_file():
    x = torch_private.empty_on_cpu((2, 3), (1, 2), torch.float16)
    assert (x.shape, x.stride(), x.dtype) == ((2, 3), (1, 2), torch.float16)
    flat = torch_private.reinterpret(x, (5,), (1,), 1)
    assert flat.data_ptr() == x.data_ptr() + 2 and flat._base is None
    torch_private.bump_versions([x])
    assert x._version == 1
    alike = torch_private.tensor_guard([x], [[None, 3]], [[1, None]])
    assert alike(x.new_empty(3, 7).T) and not any(map(alike, (x.float(), x.contiguous(), x[:, :2], 1.0)))
    assert not (torch_private.count_dispatch_modes() or torch_private.is_jit_tracing())
    assert not (torch_private.are_functorch_transforms_active() or torch_private.is_wrapper(x))
    assert all(hasattr(torch, name) for name in ("_scaled_mm", "_int_mm", "_grouped_mm"))
    assert not torch.cuda.is_available() or torch_private.current_stream(torch_private.current_gpu()) == 0

    files = Path(qdsl.__file__).parent.rglob("*.py")
    users = {
        file.name for file in files if any(map(PRIVATE.match, dotted_names(ast.parse(file.read_text()))))
    }
    assert users == {"torch_private.py"}
