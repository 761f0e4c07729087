"""Write a model as an ONNX graph.

The plain graph maps a batch of normalised images to logits. With preprocessing, the graph maps one decoded image of any
size to probabilities, and resizes and crops it as vitpe does.
"""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from jinja2 import StrictUndefined, Template
from torch import Tensor, nn

from vitpe.checkpoints import native
from vitpe.checkpoints.native import ONNX_FILE, index_onnx_weights
from vitpe.errors import UserError, import_extra
from vitpe.models.vit import ViT
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size
from vitpe.utils.console import quiet_loggers

# Weights past 2 GB, the limit of one ONNX file, go in the second file.
ONNX_FILES = (ONNX_FILE, f"{ONNX_FILE}.data")

_PREPROCESSING_TEMPLATE = Path(__file__).with_name("preprocessing.onnx.jinja")
# For each interpolation, the attributes that make ONNX's Resize match Pillow's.
_RESIZE_ATTRIBUTES = {
    "bicubic": 'mode = "cubic", cubic_coeff_a = -0.5, antialias = 1, exclude_outside = 1',
    "bilinear": 'mode = "linear", antialias = 1, exclude_outside = 1',
}


def write_onnx(model: ViT, folder: Path) -> None:
    """Write a graph from `images`, normalised `[batch, C, H, W]`, to `logits`, or to `features` if there is no head."""
    # An example of one image would fix the batch size.
    example = torch.zeros(2, model.channels, *model.size)
    output_name = "logits" if model.classes else "features"
    program = _trace(model, example, input_names=["images"], output_names=[output_name], dynamic_shapes=({0: "batch"},))
    _save_with_metadata(program, model, folder)


def write_onnx_with_preprocessing(model: ViT, folder: Path) -> None:
    """Write a graph from `image`, uint8 `[height, width, channels]` of any size, to `probabilities` or `features`."""
    example = torch.zeros(1, model.channels, *model.size)
    output_name = "probabilities" if model.classes else "features"
    module = _PixelsToProbabilities(model).eval()
    program = _trace(module, example, input_names=["pixels"], output_names=[output_name])
    _prepend_preprocessing(program.model.graph, model.size, model.preprocessing)
    _save_with_metadata(program, model, folder)


def check_onnx_support(model: ViT) -> None:
    """Raise a `UserError` if the ONNX libraries are not installed. A graph can hold any model."""
    import_extra("onnxscript", "onnx", "An ONNX export")
    import_extra("onnxruntime", "onnx", "An ONNX export")


def check_onnx_preprocessing_support(model: ViT) -> None:
    """Raise a `UserError` if a graph cannot hold the model's preprocessing, or the ONNX libraries are not installed."""
    preprocessing = model.preprocessing
    if preprocessing.value_range is not None:
        raise UserError(
            "This model has a value_range, for images of more than 8 bits, and --with_preprocessing takes uint8. "
            "Leave that flag out: the model card has code that prepares such files."
        )
    if preprocessing.interpolation not in _RESIZE_ATTRIBUTES:
        raise UserError(
            f"ONNX cannot resize as Pillow's {preprocessing.interpolation} interpolation does. "
            "Leave out --with_preprocessing, or add --data.interpolation bicubic."
        )
    check_onnx_support(model)


class _PixelsToProbabilities(nn.Module):
    """A model with normalisation before it, and its softmax or sigmoid after it."""

    def __init__(self, model: ViT) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        """Map one image of the model's size, `[1, C, H, W]` from 0 to 255, to a vector of probabilities or features."""
        preprocessing = self.model.preprocessing
        mean = torch.tensor(preprocessing.mean)[:, None, None]
        std = torch.tensor(preprocessing.std)[:, None, None]
        outputs = self.model((pixels / 255 - mean) / std)
        return self.model.probabilities(outputs)[0]


def _trace(module: nn.Module, example: Tensor, **export_options: Any) -> Any:
    """Run `torch.onnx.export` with its warnings and log messages hidden, and return the `ONNXProgram`."""
    libraries = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")
    with quiet_loggers(*libraries, level=logging.ERROR), warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(module, (example,), dynamo=True, verbose=False, **export_options)


def _prepend_preprocessing(graph: Any, size: Size, preprocessing: Preprocessing) -> None:
    """Replace the graph's input, float `[1, C, H, W]` pixels, with `image`, uint8 `[height, width, channels]`."""
    onnx_ir = import_extra("onnx_ir", "onnx")
    template = Template(_PREPROCESSING_TEMPLATE.read_text(), undefined=StrictUndefined)
    onnx_text = template.render(
        size=size,
        resized_size=preprocessing.resized_size(size),
        preprocessing=preprocessing,
        resize_attributes=_RESIZE_ATTRIBUTES[preprocessing.interpolation],
        opset=graph.opset_imports[""],
    )
    preprocessing_graph = onnx_ir.from_onnx_text(onnx_text).graph
    # The prefix keeps these names apart from those in the model's graph.
    for value in onnx_ir.convenience.create_value_mapping(preprocessing_graph).values():
        value.name = f"preprocessing_{value.name}"

    # A node or a value belongs to one graph, so each is detached before it joins the model's.
    nodes = list(preprocessing_graph)
    image = preprocessing_graph.inputs.pop()
    pixels = preprocessing_graph.outputs.pop()
    preprocessing_graph.remove(nodes)
    graph.insert_before(graph[0], nodes)
    onnx_ir.convenience.replace_all_uses_with(graph.inputs[0], pixels)
    image.name = "image"
    graph.inputs[0] = image


def _save_with_metadata(program: Any, model: ViT, folder: Path) -> None:
    """Save the graph, with JSON metadata for a server and for `vitpe.load`."""
    graph = program.model.graph
    # torch's exporter records each node's stack trace, which holds the user's paths.
    graph.metadata_props.clear()
    for node in graph.all_nodes():
        node.metadata_props.clear()

    spec = model.spec
    provenance = model.provenance
    vitpe_fields = {
        **native.describe_export(provenance),
        "model": spec.to_dict(),
        "score": provenance.scores[0].text if provenance.scores else None,
        "tensors": index_onnx_weights(model.state_dict(), graph),
        "checksum": model.checksum(),
    }
    metadata = {
        "size": spec.size,
        "preprocessing": asdict(spec.preprocessing),
        "classes": spec.classes,
        "descriptions": spec.descriptions,
        "multi_label": spec.multi_label,
        native.KEY: vitpe_fields,
    }
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    program.save(folder / ONNX_FILE)
