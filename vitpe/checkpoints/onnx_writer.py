"""A model as an ONNX graph for one image size and any batch size."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vitpe.extras import import_extra
from vitpe.model.vit import ViT

FILE = "model.onnx"
# Weights past 2 GB, the limit of one ONNX file, go in the second.
FILES = (FILE, f"{FILE}.data")
_INPUT = "images"


def require_onnx(model: ViT) -> None:
    for module in ("onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "An ONNX export")


def write_onnx(model: ViT, out: Path) -> None:
    # An example of one image would fix the batch size.
    example, usual = torch.zeros(2, model.channels, *model.size), logging.root.manager.disable
    logging.disable(max(logging.WARNING, usual))
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                model,
                (example,),
                input_names=[_INPUT],
                output_names=["logits" if model.classes else "features"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    finally:
        logging.disable(usual)
    # The exporter notes each node's stack trace, with this machine's paths.
    for part in (program.model.graph, *program.model.graph.all_nodes()):
        part.metadata_props.clear()
    spec = model.spec
    described = {
        "size": spec.size,
        "preprocessing": asdict(spec.preprocessing),
        "classes": spec.classes,
        "descriptions": spec.descriptions,
        "multi_label": spec.multi_label,
    }
    program.model.metadata_props.update({key: json.dumps(value) for key, value in described.items()})
    program.save(out / FILE)


def run_in_onnxruntime(folder: Path, images: Tensor) -> Tensor:
    session = import_extra("onnxruntime", "onnx").InferenceSession(folder / FILE, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {_INPUT: images.numpy()})[0])


def onnx_example(model: ViT, folder: str) -> str:
    path, shape = f"{folder}/{FILE}", (1, model.channels, *model.size)
    return f"""import json

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession({path!r})
about = {{key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}}
pixels = np.zeros({shape})  # In its place: your images, resized as below, from 0 to 255.
mean, std = (np.reshape(about["preprocessing"][key], (-1, 1, 1)) for key in ("mean", "std"))
(outputs,) = session.run(None, {{"{_INPUT}": ((pixels / 255 - mean) / std).astype(np.float32)}})
"""
