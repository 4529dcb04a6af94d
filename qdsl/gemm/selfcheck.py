"""On a kind of GPU that qdsl has never run on, a product kernel is checked before it is used.

The emulator runs no products. But a one-hot row picks out a column of the weights whatever the order of the
sums, so the kernel must give exactly what `dequantize` does, and that is held to the emulator.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from qdsl.api.quantized import Quantized
from qdsl.codegen.targets import Target
from qdsl.dispatch import backends
from qdsl.dispatch.backends import Backend, Runner
from qdsl.dispatch.eager import Tensors
from qdsl.errors import QdslError
from qdsl.gemm import decoded, grouped
from qdsl.gemm.launches import Launch, Site
from qdsl.model.calls import OFFSETS
from qdsl.model.jobs import BIAS, Job
from qdsl.runtime.compile.tunings import tuning_for

# Makes the weights from their stored tensors.
Weights = Callable[[Tensors], Quantized]

_ROUNDS = 16

# Whether each source that was checked passed.
_verdicts: dict[tuple[str, str], bool] = {}


def trusted(job: Job, backend: Backend, kind: Weights, site: Site, operands: Tensors) -> Runner:
    """The kernel for the GPU's target, or its portable one if that alone passes."""
    gpu = backends.gpu_of(site.device)
    tuning = tuning_for(job, site.call, gpu.target)

    def checked(target: Target) -> Runner | None:
        program = backend.generate(job, site.call, target, tuning)
        runner = backends.runner_on(gpu, program, site.call, site.sizes, site.device)
        key = target.name, program.source.text
        if not target.run_on_hardware and key not in _verdicts:
            refuse_capture(site.device)
            _verdicts[key] = _picks_columns(site.launch(runner), kind, operands)
        return runner if target.run_on_hardware or _verdicts[key] else None

    if runner := checked(gpu.target):
        return runner
    problem = f"on this {gpu.target.name}, the kernel {job.name} does not give the decoded weights"
    if runner := checked(gpu.target.portable):
        warnings.warn(f"{problem}, so its slower portable form is used", RuntimeWarning, stacklevel=2)
        return runner
    raise QdslError(f"{problem}, and nor does its portable form")


def refuse_capture(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise QdslError(
            "the first product of its kind is checked on the device, which a graph capture does not allow; "
            "warm up by making the same call once before capturing"
        )


def _picks_columns(launch: Launch, kind: Weights, operands: Tensors) -> bool:
    x = operands["x"]
    rows, depth = x.numel() // x.shape[-1], x.shape[-1]
    stored = {name: tensor for name, tensor in operands.items() if name not in ("x", BIAS, OFFSETS)}
    weights = kind(stored).dequantize(x.dtype)
    probe, bias = dict(operands), operands.get(BIAS)
    if OFFSETS in operands:
        ends = torch.arange(1, len(weights) + 1, device=x.device) * rows // len(weights)
        probe[OFFSETS] = ends.to(torch.int32)
    random = torch.Generator().manual_seed(0)
    for columns in torch.randint(depth, (_ROUNDS, rows), generator=random, device="cpu"):
        hot = probe["x"] = torch.nn.functional.one_hot(columns, depth).to(x)
        found = launch(probe).view(rows, -1)
        if not _same(found, _product(hot, weights, bias, probe.get(OFFSETS), found.dtype)):
            return False
    return True


def _product(x: Tensor, w: Tensor, bias: Tensor | None, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
    if offsets is None:
        return decoded.finish(decoded.sums(x, w), bias, dtype)
    return grouped.by_tiles(x, w, bias, offsets, dtype)


def _same(found: Tensor, wanted: Tensor) -> bool:
    """Matrix instructions may flush subnormals, and where they do, the vendor's kernel may not."""
    least = torch.finfo(found.dtype).smallest_normal
    return bool(((found == wanted) | ((found - wanted).abs() < least) | ~wanted.isfinite()).all())
