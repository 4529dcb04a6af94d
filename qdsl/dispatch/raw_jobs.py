"""Running a job that no request names, eagerly, on one matrix."""

from qdsl.dispatch import binding, plans
from qdsl.dispatch.backends import BackendName
from qdsl.dispatch.shapes import Geometry, tensor_view
from qdsl.dispatch.tasks import Operands, Task, Tensors
from qdsl.model.jobs import Job


def run_job(job: Job, operands: Operands, backend: BackendName = None) -> Tensors:
    """The job's outputs by name. `operands` has its inputs, and `x` gives the shape."""
    results: Tensors = plans.run(_plan, (job, backend, operands["x"].shape[-1]), ((), operands, {}))
    return results


def _plan(key: tuple[Job, BackendName, int], _: object, operands: Operands, outs: Operands) -> Operands:
    job, backend, cols = key
    geometry = Geometry((operands["x"].shape[0], cols))
    results = {output.tensor.name: tensor_view(output.tensor, geometry) for output in job.outputs}
    return binding.plan(Task(job, geometry, {}, {}, results), backend, operands, outs)
