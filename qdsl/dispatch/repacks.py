"""Running a repack, and refusing it where this shape or this data would not keep its values."""

from qdsl.dispatch import ops
from qdsl.dispatch.requests import PROVE_REPACK, Request
from qdsl.dispatch.shapes import Shape
from qdsl.dispatch.tasks import Tensors, geometry_of
from qdsl.model.jobs import Job
from qdsl.transforms.repacking import refusal


def run(request: Request, shape: Shape, stored: Tensors, grouping: Tensors) -> Tensors:
    """The target's stored tensors and arrays."""

    def results(request: Request, job: Job) -> Tensors:
        operands = {name: stored[name.removesuffix(".from")] for name in job.sources} | grouping
        return ops.run(request, shape, operands, {}, [output.tensor.name for output in job.outputs])

    repacking = request.repacking
    geometry = geometry_of(shape, request.batched, grouping)
    # A group may have any number of rows, and two paddings that agree on one row agree on all.
    for rows in (geometry.rows, 1) if grouping else (geometry.rows,):
        have, want = (list(frame.shape(rows, geometry.cols)) for frame in repacking.frames)
        if have != want:
            raise refusal(*repacking.names, f"the first pads this shape to {have}, and the second to {want}")
    tensors = results(request, repacking.job)
    if repacking.runtime_checks:
        errors = results(request._replace(verb=PROVE_REPACK), repacking.proof)
        for error, reason in zip(errors.values(), repacking.runtime_checks, strict=True):
            if not error.is_meta and error.cpu().any():
                raise refusal(*repacking.names, reason)
    return tensors | {name: stored[own] for name, own in repacking.arrays.items()}
