"""Quantizes a tensor with a generated kernel, and compares the result with the emulator's."""

from pathlib import Path

import torch

import qdsl

fmt = qdsl.load(Path(__file__).with_name("my_fp4.qdsl"))
device, backend = ("cuda", "gpu") if torch.cuda.is_available() else ("cpu", "sim:sm_90")

torch.manual_seed(0)
x = torch.randn(256, 1024, dtype=torch.bfloat16)
q = fmt.quantize(x.to(device), backend=backend)
y = q.dequantize(backend=backend).cpu()

expected = fmt.quantize(x, backend="emulator")
assert all(q.tobytes(name) == expected.tobytes(name) for name in q)
assert torch.equal(y.view(torch.int16), expected.dequantize().view(torch.int16))

print(f"{fmt.name} on {backend}: {x.dtype} {list(x.shape)}, {x.nbytes:,} bytes")
for name, tensor in q.items():
    print(f"  {name}: {tensor.dtype} {list(tensor.shape)}, {tensor.nbytes:,} bytes")
print(f"The relative error is {(y.float() - x).norm() / x.float().norm():.1%}.")
print("The stored bytes and the decoded values equal the emulator's.")
