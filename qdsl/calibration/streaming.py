"""Running a model that the device cannot hold, by bringing its blocks there one at a time."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Sequential

# The share of a GPU's free memory that blocks may keep while the model samples. The rest is for its cache.
RESIDENT_SHARE = 0.5


class Streaming(ExitStack):
    """While it is open, all of the model but its blocks is on the device, and one block at a time.

    Tensors keep their identity, and get their own memory back when they leave, whatever they held meanwhile.
    Without a device, each stays where it is.
    """

    def __init__(self, model: Module, device: torch.device | None) -> None:
        super().__init__()
        self.device, self.blocks = device, list(dict.fromkeys(_blocks(model)))
        self._homes = {tensor: tensor.data for tensor in _tensors(model)}
        inside = {module for block in self.blocks for module in block.modules()}
        outside = (module for module in model.modules() if module not in inside)
        self._resident = {tensor for module in outside for tensor in _tensors(module, recurse=False)}
        self._visitors: set[Tensor] = set()
        self.callback(self._send_home, set(self._homes))

    def __enter__(self) -> Any:
        try:
            self._bring(self._resident)
        except BaseException:
            self.close()
            raise
        return self

    def visit(self, block: Module) -> None:
        """Brings a block to the device, in place of the last."""
        wanted = _tensors(block) - self._resident
        self._send_home(self._visitors - wanted)
        self._bring(wanted - self._visitors)
        self._visitors = wanted

    def follow_calls(self) -> None:
        """From now on a block comes when it is called, and those that there is room for stay."""
        is_gpu = self.device is not None and self.device.type == "cuda"
        room = RESIDENT_SHARE * torch.cuda.mem_get_info(self.device)[0] if is_gpu else 0
        for block in self.blocks:
            room -= sum(tensor.nbytes for tensor in _tensors(block))
            if room >= 0:
                self._bring(_tensors(block))
                self._resident |= _tensors(block)
            else:
                self.enter_context(block.register_forward_pre_hook(lambda module, _: self.visit(module)))

    def _bring(self, tensors: set[Tensor]) -> None:
        for tensor in tensors:
            tensor.data = self._homes[tensor].to(self.device)

    def _send_home(self, tensors: set[Tensor]) -> None:
        for tensor in tensors:
            tensor.data = self._homes[tensor]


def _blocks(module: Module) -> Iterator[Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        is_block = isinstance(module, ModuleList | Sequential) and not isinstance(child, ModuleList)
        yield from [child] if is_block else _blocks(child)


def _tensors(module: Module, recurse: bool = True) -> set[Tensor]:
    return {*module.parameters(recurse), *module.buffers(recurse)}
