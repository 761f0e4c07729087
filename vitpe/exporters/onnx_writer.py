"""A model as an ONNX graph: from a batch of normalised images to logits, or from one decoded image to probabilities."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vitpe.checkpoints import native
from vitpe.checkpoints.onnx_weights import locate_weights
from vitpe.errors import import_extra
from vitpe.exporters.onnx_preprocessing import prepend_preprocessing, require_onnx_preprocessing
from vitpe.models.vit import ViT

FILE = "model.onnx"
# Weights past 2 GB, the limit of one ONNX file, go in the second.
FILES = (FILE, f"{FILE}.data")


class _PixelsToProbabilities(nn.Module):
    """Takes one image of the model's size, as `[1, C, H, W]` from 0 to 255. Gives a vector."""

    def __init__(self, model: ViT) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        spec = self.model.spec
        mean, std = (
            torch.tensor(values)[:, None, None] for values in (spec.preprocessing.mean, spec.preprocessing.std)
        )
        return self.model.probabilities(self.model((pixels / 255 - mean) / std))[0]


def require_onnx(model: ViT) -> None:
    for module in ("onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "An ONNX export")


def require_onnx_with_preprocessing(model: ViT) -> None:
    require_onnx_preprocessing(model.preprocessing)
    require_onnx(model)


def write_onnx(model: ViT, out: Path) -> None:
    # An example of one image would fix the batch size.
    example = torch.zeros(2, model.channels, *model.size)
    output = "logits" if model.classes else "features"
    program = _trace(model, example, input_names=["images"], output_names=[output], dynamic_shapes=({0: "batch"},))
    _save(program, model, out)


def write_onnx_with_preprocessing(model: ViT, out: Path) -> None:
    example = torch.zeros(1, model.channels, *model.size)
    output = "probabilities" if model.classes else "features"
    program = _trace(_PixelsToProbabilities(model).eval(), example, input_names=["pixels"], output_names=[output])
    prepend_preprocessing(program.model.graph, model.size, model.preprocessing)
    _save(program, model, out)


def _trace(module: nn.Module, example: Tensor, **options: Any) -> Any:
    usual = logging.root.manager.disable
    logging.disable(max(logging.WARNING, usual))
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.onnx.export(module, (example,), dynamo=True, verbose=False, **options)
    finally:
        logging.disable(usual)


def _save(program: Any, model: ViT, out: Path) -> None:
    graph = program.model.graph
    # The exporter notes each node's stack trace, with this machine's paths.
    for part in (graph, *graph.all_nodes()):
        part.metadata_props.clear()
    spec = model.spec
    made = model.provenance
    metadata = {
        "size": spec.size,
        "preprocessing": asdict(spec.preprocessing),
        "classes": spec.classes,
        "descriptions": spec.descriptions,
        "multi_label": spec.multi_label,
        native.KEY: native.describe_export(made)
        | {"model": spec.to_dict(), "score": made.scores[0].words if made.scores else None}
        | {"tensors": locate_weights(model.state_dict(), graph), "checksum": model.checksum()},
    }
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    program.save(out / FILE)
