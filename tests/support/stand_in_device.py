"""A device that holds values: CPU tensors that claim to be on Apple's MPS, and fail where tensors there would.

A tensor is on the device if its storage is marked. So views, `nn.Parameter` and `Module.to` share and move memory as
they do on a GPU. An operation fails if it mixes devices, hands a device tensor to NumPy, or gives float64.
"""

import torch
from lightning.fabric.accelerators.mps import MPSAccelerator
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("mps", 0)

_CPU = torch.device("cpu")
_DEVICE_ATTRIBUTES = {"device": DEVICE, "is_cpu": False, "is_mps": True}
# These take a second tensor from any device.
_CROSS_DEVICE = {"copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}


class StandInDevice(TorchFunctionMode):
    """Provides the device to the code that runs within it. `num_operations` counts the calls that ran there."""

    def __init__(self):
        super().__init__()
        self.num_operations = 0

    def install(self, monkeypatch):
        """Make torch and Lightning list the device."""
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
        monkeypatch.setattr(torch.mps, "manual_seed", lambda seed: None)
        monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: None)
        return self

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return _read_attribute(function, args[0])
        if name == "cpu":
            return _move(args[0], _CPU, **kwargs)
        if name in ("to", "type_as"):
            return _move(*args, **kwargs)
        if kwargs.get("device") is not None and name != "_parse_to":
            return _create(function, args, kwargs)

        tensors = _tensors_in(args, kwargs)
        if not any(map(_is_on_device, tensors)) or name in _CROSS_DEVICE:
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert mps:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if name in ("__getitem__", "__setitem__") and _is_on_device(args[0]):
            # Indices may come from the host, and so may the values that are assigned to a slice.
            has_index_tensor = bool(_tensors_in(args[1]))
            tensors = _tensors_in(args[0], args[2:]) if has_index_tensor else []
        elif name == "__setitem__" and not _tensors_in(args[1]):
            return function(*args, **kwargs)
        if any(tensor.ndim > 0 and not _is_on_device(tensor) for tensor in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found mps:0 and cpu")
        self.num_operations += 1
        return _mark_on_device(function(*args, **kwargs))


def _read_attribute(getter, tensor):
    value = getter(tensor)
    if not _is_on_device(tensor):
        return value
    name = getattr(getter.__self__, "__name__", "")
    if name in _DEVICE_ATTRIBUTES:
        return _DEVICE_ATTRIBUTES[name]
    # The backward pass runs below this mode, so a gradient is marked as it is read.
    return _mark_on_device(value)


def _move(tensor, *args, copy=False, **kwargs):
    """Do what `Tensor.to` does. A tensor that goes to or from the device is copied."""
    if args and isinstance(args[0], Tensor):
        other = args[0]
        args = (DEVICE if _is_on_device(other) else other.device, other.dtype)
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    ends_on_device = _is_on_device(tensor) if device is None else _is_stand_in(device)
    moved = tensor.to(
        _CPU if ends_on_device else device,
        dtype,
        copy=copy or ends_on_device != _is_on_device(tensor),
        memory_format=memory_format or torch.preserve_format,
    )
    return _mark_on_device(moved) if ends_on_device else moved


def _create(function, args, kwargs):
    """Call a function that takes a `device`, such as `torch.zeros`."""
    ends_on_device = _is_stand_in(kwargs["device"])
    if ends_on_device:
        kwargs = kwargs | {"device": _CPU}
    created = function(*args, **kwargs)
    if not isinstance(created, Tensor) or ends_on_device == _is_on_device(created):
        return created
    # It may share the memory of a tensor or an array on the other side, as torch.as_tensor's result does.
    created = created.clone()
    return _mark_on_device(created) if ends_on_device else created


def _mark_on_device(result):
    for tensor in _tensors_in(result):
        if tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        tensor.untyped_storage().on_stand_in = True
    return result


def _is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "on_stand_in", False)


def _is_stand_in(device):
    return torch.device(device).type == DEVICE.type


def _tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
