"""Where a model's tensors are in its ONNX graph, whose optimiser renames, transposes, merges and folds them."""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def locate_weights(state: Mapping[str, Tensor], graph: Any) -> dict[str, dict[str, Any]]:
    """Return for each tensor the initializer that has its values, or the values themselves if they were folded away."""
    names = {_digest(value.const_value.numpy()): name for name, value in graph.initializers.items()}
    places = {}
    for key, tensor in state.items():
        values = tensor.detach().float().numpy()
        place: dict[str, Any] = {"shape": values.shape}
        if name := names.get(_digest(values)):
            place["initializer"] = name
        elif name := names.get(_digest(values.T)):
            place["transposed"] = name
        else:
            place["float32"] = b64encode(values.astype("<f4").tobytes()).decode()
        places[key] = place
    return places


def collect_weights(places: Mapping[str, Mapping[str, Any]], graph: Any) -> dict[str, Tensor]:
    """Return the state dict that `locate_weights` described. Raises `KeyError` if an initializer is gone."""
    state = {}
    for key, place in places.items():
        if "initializer" in place:
            values = graph.initializers[place["initializer"]].const_value.numpy()
        elif "transposed" in place:
            values = graph.initializers[place["transposed"]].const_value.numpy().T
        else:
            values = np.frombuffer(b64decode(place["float32"]), "<f4")
        state[key] = torch.tensor(values).reshape(place["shape"])
    return state


def _digest(values: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(values).data).digest()
