"""The GEMM: products of plain and quantized matrices.

`ops` sends a call through torch's dispatcher when torch traces or differentiates it, and otherwise to its
plan. On a miss `problem` checks the operands, and `select` takes the first path that suits them: `scaled_mm`,
`int8`, `generated` or `dequantized`.
"""

from qdsl.gemm.choices import Choice
from qdsl.gemm.ops import explain_matmul, matmul
from qdsl.gemm.prepacking import prepack

__all__ = ["Choice", "explain_matmul", "matmul", "prepack"]
