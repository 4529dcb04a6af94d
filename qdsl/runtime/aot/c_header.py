"""A C header that launches a set of kernels, for programs with no Python."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from qdsl.codegen.index import symbol
from qdsl.codegen.names import Names
from qdsl.codegen.row_map import INDEXED_ROWS
from qdsl.codegen.targets import Family
from qdsl.codegen.templates import render
from qdsl.codegen.variant import activations
from qdsl.model.calls import SCRATCH, SEED, Call
from qdsl.model.grids import COLS, ELEMENT
from qdsl.model.jobs import Job
from qdsl.runtime.aot.kernel_sets import KernelSet

APIS = {
    Family.CUDA: {
        "header": "cuda.h",
        "prefix": "cu",
        "launch": "cuLaunchKernel",
        "module": "CUmodule",
        "function": "CUfunction",
        "stream": "CUstream",
        "status": "CUresult",
        "success": "CUDA_SUCCESS",
        "invalid": "CUDA_ERROR_INVALID_VALUE",
    },
    Family.HIP: {
        "header": "hip/hip_runtime_api.h",
        "prefix": "hip",
        "launch": "hipModuleLaunchKernel",
        "module": "hipModule_t",
        "function": "hipFunction_t",
        "stream": "hipStream_t",
        "status": "hipError_t",
        "success": "hipSuccess",
        "invalid": "hipErrorInvalidValue",
    },
}


class Parameter(NamedTuple):
    """A parameter of the C function that launches the kernels."""

    type: str
    name: str
    note: str

    @property
    def is_pointer(self) -> bool:
        return self.type.endswith("*")

    @property
    def word(self) -> str:
        """The 64 bits that a kernel takes for it."""
        if self.is_pointer:
            return f"(uintptr_t){self.name}"
        return f"qdsl_bits({self.name})" if self.type == "float" else self.name


def c_header(kernels: KernelSet, name: str, binary: str) -> str:
    """The header's text. All that it defines starts with `name`, and `binary` names the compiled file."""
    host, names = kernels.program.host, Names()
    sizes = [("scratch", host.scratch_bytes), *host.nbytes]
    derived = [
        (name, value if _has_other_rows(kernels.job, name) else f"rows > 1 ? {value} : 0")
        for name, value in host.strides
    ]
    return render(
        "deploy/launch.h.j2",
        name=name,
        binary=binary,
        api=APIS[kernels.program.source.target.family],
        host=host,
        is_product=bool(kernels.job.product),
        conditions=[*host.assumes, *_multiples(kernels.job), *_layouts(kernels.job, kernels.call)],
        derived=derived,
        needed=lambda text: [(name, value) for name, value in derived if re.search(rf"\b{name}\b", text)],
        requirements=list(_requirements(kernels)),
        sizes=[(names.fresh(f"{tensor}_bytes"), expression) for tensor, expression in sizes],
        parameters=_parameters(kernels, names),
        spell=lambda expression: re.sub(r"\b(lesser|greater)\(", r"qdsl_\1(", expression),
    )


def _parameters(kernels: KernelSet, names: Names) -> dict[str, Parameter]:
    """The launch's parameters by buffer, in the spec's order, so that no plan changes a signature."""
    recipe, job, found = kernels.recipe, kernels.job, {}

    def add(buffer: str, type: str, note: str) -> None:
        # A suffix keeps a spec's names clear of the system headers' macros.
        found[buffer] = Parameter(type, names.fresh(buffer + ("_at" if "*" in type else "_value")), note)

    if job.product:
        add(
            "x",
            "const void*",
            f"{activations(job).type}, a row for each token, padded with zeros to 16 bytes",
        )
    written = {output.tensor.name for output in job.outputs}
    given = (f"{field.name}.given" for field in recipe.fields)
    for name in ("x", *(node.name for node in recipe.inputs), *given):
        if node := job.inputs.get(name):
            block = "element" if node.grid.block == ELEMENT else node.grid.block
            add(
                name,
                *(("const void*", f"{node.type}, one per {block}") if node.type else ("float", "a number")),
            )
    for name in (*(tensor.name for tensor in recipe.tensors), *(array.name for array in recipe.arrays)):
        if (name in job.sources or name in job.arrays) and name not in written:
            add(name, "const void*", "as stored")
    for name, table in job.tables.items():
        add(name, "const void*", f"{table.type} [{', '.join(str(n or '_') for n in table.shape)}]")
    if job.index:
        add(job.index.name, "const void*", f"{job.index.type}, one for each of `rows`")
    found |= {name: Parameter("uint64_t", name, note) for name, note in kernels.program.host.sizes}
    if job.needs_seed:
        type = "uint64_t" if kernels.call.seed_by_value else "const void*"
        add(SEED, type, "64 bits, for stochastic rounding")
    for output in job.outputs:
        add(
            output.tensor.name,
            "void*",
            "written in the chosen rows" if output.tensor.indexed else "written in full",
        )
    found[SCRATCH] = Parameter("void*", "scratch", "needs no clearing, and may be NULL if it has no bytes")
    return found


def _multiples(job: Job) -> Iterator[str]:
    """The conditions of Job.check_shape."""
    for frame, axis, multiple, _ in job.multiples:
        yield f"({frame.shape(symbol('rows'), symbol('cols'))[axis]}) % {multiple} == 0"
    for frame, width, _ in job.widths:
        yield f"({frame.shape(symbol('rows'), symbol('cols'))[COLS]}) == {width}"


def _requirements(kernels: KernelSet) -> Iterator[str]:
    """The conditions on the launch's other sizes."""
    job, call = kernels.job, kernels.call
    yield from (f"{name} > 0" for name, _ in kernels.program.host.sizes)
    yield from kernels.program.host.limits
    if job.page_rows > 1:
        yield f"{INDEXED_ROWS} % {job.page_rows} == 0"
    yield from _layouts(job, call, indexed=True)


def _has_other_rows(job: Job, stride: str) -> bool:
    """Whether a stride stays as it is when `rows` is 1."""
    return bool(job.product) or (stride == "x_row_stride" and "x" in job.inputs and job.inputs["x"].indexed)


def _layouts(job: Job, call: Call, indexed: bool = False) -> Iterator[str]:
    """The conditions under which each layout with an alternative is the one that the call selects."""
    planes = {plane for tensor in job.tensors if tensor.indexed == indexed for plane in tensor.planes}
    name, rows = (INDEXED_ROWS, call.indexed_rows) if indexed else ("rows", call.rows)
    for plane, alternative in (each for each in job.alternatives if each[0] in planes):
        tiles = plane.tiles(alternative.axis, symbol(name), symbol("cols"))
        applies = alternative.applies(plane.tiles(alternative.axis, rows, call.cols))
        yield f"{'' if applies else '!'}(({tiles}) {alternative.sign} {alternative.tiles})"
