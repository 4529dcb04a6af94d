"""A few statements, held to the emulator."""

import qdsl
from tests.support.tensors import stored


def assert_same(statements, x, *, backend="sim:sm_90", types="", **given):
    format = qdsl.parse(f"{types} format f {{ {statements}  decode = data }}")
    found = stored(format.quantize(x, seed=0, backend=backend, **given))
    expected = stored(format.quantize(x.cpu(), seed=0, **given))
    differing = [name for name in expected if found[name] != expected[name]]
    assert not differing, f"{differing} differ from the emulator's"
