"""Takes a model back from accelerate, which `device_map=` and `enable_model_cpu_offload` put in charge of it."""

from __future__ import annotations

from torch import nn


def remove_hooks(model: nn.Module) -> None:
    """The weights that it keeps on the disk or aside come back to the CPU."""
    hooks = [module._hf_hook for module in model.modules() if hasattr(module, "_hf_hook")]
    if not hooks:
        return
    from accelerate.hooks import remove_hook_from_module

    offloading = [each for hook in hooks for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]
    for hook in offloading:
        hook.original_devices = dict.fromkeys(hook.original_devices, "cpu")
    remove_hook_from_module(model, recurse=True)
    if offloading and hasattr(model, "tie_weights"):
        model.tie_weights()
    vars(model).pop("hf_device_map", None)
