"""Takes a model back from accelerate, which `device_map=` and `enable_model_cpu_offload` put in charge of it."""

from __future__ import annotations

from contextlib import ExitStack

from torch import nn


def remove_hooks(model: nn.Module, undo: ExitStack) -> None:
    """The weights that it keeps on the disk or aside come back to the CPU."""
    hooked = {module: module._hf_hook for module in model.modules() if hasattr(module, "_hf_hook")}
    if not hooked:
        return
    from accelerate.hooks import add_hook_to_module, remove_hook_from_module

    hooks = (each for hook in hooked.values() for each in getattr(hook, "hooks", [hook]))
    offloading = [hook for hook in hooks if getattr(hook, "offload", False)]
    for hook in offloading:
        hook.original_devices = dict.fromkeys(hook.original_devices, "cpu")
    remove_hook_from_module(model, recurse=True)
    for module, hook in reversed(hooked.items()):
        undo.callback(add_hook_to_module, module, hook)
    if offloading and hasattr(model, "tie_weights"):
        model.tie_weights()
    if (device_map := vars(model).pop("hf_device_map", None)) is not None:
        undo.callback(setattr, model, "hf_device_map", device_map)
