"""What a torch module is, judged by its structure: a linear layer, experts, a router or an adapter."""

import copy
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import torch
from torch.nn import Module

ADAPTER = re.compile(r"(^|[._])(lora|adapters?|modules_to_save)(?![a-z])", re.IGNORECASE)

_PRODUCT = r"matmul\(x, (getattr\(weight, m?T\)|t\(weight\))\)"
_LINEAR = re.compile(rf"linear\(x, weight(, bias|, None)?\)|{_PRODUCT}|add\({_PRODUCT}, bias\)")


class Routing(Enum):
    """How a module that stacks its experts' weights is told which rows go to which."""

    TOP_K = auto()  # each token's experts and their weights: transformers' common interface
    EVEN = auto()  # as many rows for each expert, in order: Llama 4
    COUNTS = auto()  # rows in order, and a list of how many each expert has: JetMoE


def routing_of(module: Module) -> Routing | None:
    if hasattr(module, "is_transposed") and hasattr(module, "has_gate"):
        return Routing.TOP_K
    if type(module).__name__ == "Llama4TextExperts":
        return Routing.EVEN
    return Routing.COUNTS if type(module).__name__.endswith("ParallelExperts") else None


def weights_of(module: Any) -> dict[str, bool]:
    """The parameters that qdsl's layers can multiply by, and whether each is [inputs, outputs].

    A module has none if it computes anything that those layers would not.
    """
    # accelerate wraps `forward` to move the inputs, which qdsl keeps, or to fetch an offloaded weight.
    if "forward" in vars(module) and getattr(getattr(module, "_hf_hook", None), "offload", True):
        return {}
    match routing_of(module):
        case Routing.TOP_K:
            first = "gate_up_proj" if module.has_gate else "up_proj"
            names, transposed, dims = [first, "down_proj"], module.is_transposed, 3
        case Routing.EVEN:
            names, transposed, dims = ["gate_up_proj", "down_proj"], True, 3
        case Routing.COUNTS:
            names, transposed, dims = ["weight"], False, 3
        case None if _is_conv1d(module) or _is_linear(module):
            names, transposed, dims = ["weight"], _is_conv1d(module), 2
        case _:
            return {}
    # Pruning and parametrizations compute a weight from other parameters.
    own = dict(module.named_parameters(recurse=False))
    held = all(name in own and not torch.nn.parameter.is_lazy(own[name]) for name in names)
    fits = held and all(own[name].is_floating_point() and own[name].dim() == dims for name in names)
    return dict.fromkeys(names, transposed) if fits else {}


def routers(block: Module) -> Iterator[Module]:
    """The linear layers beside the block's experts that give one value for each, or one for a shared one."""
    counts = {_count_experts(name, child) for name, child in block.named_children()} - {0}
    for child in block.children() if counts else ():
        linears = [each for each in child.modules() if isinstance(each, torch.nn.Linear)]
        if len(linears) == 1 and linears[0].out_features in {1, *counts}:
            yield linears[0]


def adapted(wrapper: Module) -> str | None:
    """The name of the child to which a wrapper, such as PEFT's, adds an adapter."""
    children = {name: child for name, child in wrapper.named_children() if _has_tensors(child)}
    names = [*children, *(name for name, _ in wrapper.named_parameters(recurse=False))]
    others = [name for name in names if not ADAPTER.search(name)]
    if len(others) == 1 < len(names) and others[0] in children:
        return others[0]
    # Whatever their names, two thin matrices that span the third are a low-rank update of it.
    sizes = {name: _sizes(child) for name, child in children.items()}
    for name, (inputs, outputs) in sizes.items() if len(names) == len(sizes) == 3 else ():
        rank = min(map(min, sizes.values()))
        pair = sorted(size for other, size in sizes.items() if other != name)
        if 0 < 2 * rank <= min(inputs, outputs) and pair == sorted([(inputs, rank), (rank, outputs)]):
            return name
    return None


def _has_tensors(module: Module) -> bool:
    return any(True for tensors in (module.parameters(), module.buffers()) for _ in tensors)


def _sizes(layer: Module) -> tuple[int, int]:
    return getattr(layer, "in_features", 0), getattr(layer, "out_features", 0)


def _count_experts(name: str, module: Module) -> int:
    if routing_of(module):
        return next((len(weight) for weight in module.parameters() if weight.dim() == 3), 0)
    return (
        len(module)
        if "expert" in name and isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)
        else 0
    )


def _is_conv1d(module: Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is [inputs, outputs]."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def _is_linear(module: Module) -> bool:
    """Whether it computes `x @ weight.T + bias` and no more. A subclass's own `forward` is traced."""
    if not isinstance(module, torch.nn.Linear):
        return False
    if type(module).forward is torch.nn.Linear.forward:
        return True
    try:
        twin, formulas = copy.copy(module), []
        for twin.training in (False, True):
            *_, output = torch.fx.Tracer().trace(twin).nodes
            formulas.append(_formula(output.args[0]))
    except Exception:  # whatever the subclass raises when it is given symbols
        return False
    has_bias = module.bias is not None
    return all(_LINEAR.fullmatch(formula) and ("bias" in formula) == has_bias for formula in formulas)


def _formula(node: object) -> str:
    if not isinstance(node, torch.fx.Node):
        return str(node)
    if node.op in ("placeholder", "get_attr"):
        return "x" if node.op == "placeholder" else str(node.target)
    arguments = ", ".join(map(_formula, (*node.args, *node.kwargs.values())))
    return f"{getattr(node.target, '__name__', node.target)}({arguments})"
