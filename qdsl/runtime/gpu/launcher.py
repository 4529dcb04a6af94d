"""The warm path: launches whose arguments are laid out beforehand, all but the addresses and the stream."""

from collections import deque
from collections.abc import Callable
from ctypes import c_void_p

from qdsl.codegen.program import Launch
from qdsl.runtime.gpu.arguments import Arguments, Run
from qdsl.runtime.gpu.driver import Context, Driver

Start = Callable[[], int]


def launcher(
    driver: Driver, context: Context, current_stream: Callable[[], int], lay_out: Callable[[], Arguments]
) -> Run:
    """A function that makes the launches one by one."""

    def new_block() -> tuple[Run, list[tuple[Start, c_void_p, Launch]]]:
        fill, kernels = lay_out()
        return fill, [(*driver.starter(context, kernel), kernel.launch) for kernel in kernels]

    def start_in_context(start: Start, launch: Launch) -> None:
        with driver.using(context):
            driver.check(start(), f"launching {launch.kernel}")

    # Each thread needs a block of its own. Taking it from a deque is atomic, and cheaper than a lock.
    idle = deque([new_block()])

    def run(*values: int) -> None:
        try:
            block = idle.pop()
        except IndexError:
            block = new_block()
        fill, starts = block
        fill(*values)
        for start, stream, launch in starts:
            stream.value = current_stream()
            if start():
                start_in_context(start, launch)
        idle.append(block)

    return run
