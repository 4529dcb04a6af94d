"""Products of plain and quantized matrices.

`ops` sends a call through the dispatcher when torch traces or differentiates it, and otherwise straight to
`plans`, which looks up how such operands are multiplied. On a miss `problems` checks them, and the first path
that suits them makes the plan: `scaled`, `integers`, `skinny`, `grouped` or `decoded`.
"""

from qdsl.gemm.choices import Choice
from qdsl.gemm.ops import explain_matmul, matmul

__all__ = ["Choice", "explain_matmul", "matmul"]
