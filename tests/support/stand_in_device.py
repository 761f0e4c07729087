"""A device that holds values: CPU tensors that claim to be on Apple's MPS, and fail where tensors there would.

A tensor is on the device if its storage is marked. So views, `nn.Parameter` and `Module.to` share and move memory as
they do on a GPU. An operation fails if it mixes devices, hands a device tensor to NumPy, or gives float64.
"""

import torch
from lightning.fabric.accelerators.mps import MPSAccelerator
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
DEVICE = torch.device("mps", 0)
# These take a second tensor from any device.
CROSS_DEVICE = {"copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
INDEXING = {"__getitem__", "__setitem__"}


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "on_stand_in", False)


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def mark(result):
    for tensor in tensors_in(result):
        if tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        tensor.untyped_storage().on_stand_in = True
    return result


def names_the_device(device):
    return device is not None and torch.device(device).type == DEVICE.type


class StandInDevice(TorchFunctionMode):
    """`operations` counts the calls that ran on the device."""

    def __init__(self):
        super().__init__()
        self.operations = 0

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
            return self._attribute(function, args[0])
        if name in ("to", "cpu", "type_as"):
            return self._move(name, *args, **kwargs)
        if kwargs.get("device") is not None and name != "_parse_to":
            return self._create(function, args, kwargs)

        tensors = tensors_in(args, kwargs)
        if not any(map(is_on_device, tensors)) or name in CROSS_DEVICE:
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert mps:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if name in INDEXING and is_on_device(args[0]):
            # Indices may come from the host, and so may the values that are assigned to a slice.
            tensors = tensors_in(args[0], args[2:]) if tensors_in(args[1]) else []
        elif name == "__setitem__" and not tensors_in(args[1]):
            return function(*args, **kwargs)
        if any(tensor.ndim and not is_on_device(tensor) for tensor in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found mps:0 and cpu")
        self.operations += 1
        return mark(function(*args, **kwargs))

    def _attribute(self, getter, tensor):
        value = getter(tensor)
        if not is_on_device(tensor):
            return value
        name = getattr(getter.__self__, "__name__", "")
        # The backward pass runs below this mode, so a gradient is marked as it is read.
        return {"device": DEVICE, "is_cpu": False, "is_mps": True}.get(name, mark(value))

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name == "cpu":
            args = (CPU,)
        elif args and isinstance(args[0], Tensor):
            args = (DEVICE if is_on_device(args[0]) else args[0].device, args[0].dtype)
        device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        to_device = is_on_device(tensor) if device is None else names_the_device(device)
        moved = tensor.to(
            CPU if to_device else device,
            dtype,
            copy=copy or to_device != is_on_device(tensor),
            memory_format=memory_format or torch.preserve_format,
        )
        return mark(moved) if to_device else moved

    def _create(self, function, args, kwargs):
        to_device = names_the_device(kwargs["device"])
        created = function(*args, **kwargs | {"device": CPU} if to_device else kwargs)
        if not isinstance(created, Tensor) or to_device == is_on_device(created):
            return created
        # It may share the memory of a tensor or an array on the other side, as torch.as_tensor's result does.
        return mark(created.clone()) if to_device else created.clone()
