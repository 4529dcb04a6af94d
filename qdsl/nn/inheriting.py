"""Putting one module in another's place, with all that was attached to the other."""

from collections.abc import Collection, Mapping
from typing import Any

from torch.nn import Module

_TENSORS_AND_CHILDREN = "_parameters", "_buffers", "_modules"
# What accelerate and `Module.compile` attach, which would go on calling the old module.
_BOUND = "forward", "_old_forward", "_compiled_call_impl"
_BUILT_IN = frozenset(vars(Module()))


def inherit(new: Module, old: Module, without: Collection[str] = ()) -> None:
    """Gives `new` the hooks and mode of `old`, and those of its members that `new` lacks, less `without`.

    The tables of hooks are shared, so a hook's handle goes on working.
    """
    ours, theirs = vars(new), vars(old)
    taken = {*without, *ours, *(name for table in _TENSORS_AND_CHILDREN for name in ours[table])}
    for name, value in theirs.items():
        if name in _TENSORS_AND_CHILDREN:
            ours[name].update({key: member for key, member in value.items() if key not in taken})
        elif name == "_non_persistent_buffers_set":
            ours[name] |= value - taken
        elif name in _BUILT_IN or name not in (*taken, *_BOUND):
            ours[name] = value
    # These alone hold on to their module, and weakly.
    hooks: dict[int, Any] = theirs["_load_state_dict_pre_hooks"]
    ours["_load_state_dict_pre_hooks"] = type(hooks)(
        {key: type(hook)(hook.hook, new) if hook.with_module else hook for key, hook in hooks.items()}
    )


def replace(model: Module, new: Mapping[Module, Module]) -> None:
    """Puts each new module wherever its old one is. A layer that is used in several places stays one."""
    for parent in list(model.modules()):
        children: dict[str, Any] = vars(parent)["_modules"]
        children.update({name: new[child] for name, child in children.items() if child in new})
    for module in new.values():
        if hook := vars(module).pop("_hf_hook", None):
            add_hook(module, hook)


def add_hook(module: Module, hook: Any) -> None:
    """Attaches one of accelerate's hooks. If there is one, that package is installed."""
    from accelerate.hooks import add_hook_to_module

    add_hook_to_module(module, hook)
