"""The start of an ONNX graph that takes a decoded image of any size, and resizes and crops it as vitpe does."""

from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, Template

from vitpe.errors import UserError, import_extra
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size

# The attributes with which ONNX's Resize has Pillow's kernels.
_RESIZE_ATTRIBUTES = {
    "bicubic": 'mode = "cubic", cubic_coeff_a = -0.5, antialias = 1, exclude_outside = 1',
    "bilinear": 'mode = "linear", antialias = 1, exclude_outside = 1',
}


def require_onnx_preprocessing(preprocessing: Preprocessing) -> None:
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


def prepend_preprocessing(graph: Any, size: Size, preprocessing: Preprocessing) -> None:
    """Replace the graph's input, float `[1, C, H, W]` pixels, with `image`, uint8 `[height, width, channels]`."""
    onnx_ir = import_extra("onnx_ir", "onnx")
    template = Template(Path(__file__).with_name("preprocessing.onnx.jinja").read_text(), undefined=StrictUndefined)
    text = template.render(
        size=size,
        frame=preprocessing.resized_size(size),
        preprocessing=preprocessing,
        resize=_RESIZE_ATTRIBUTES[preprocessing.interpolation],
        fill=preprocessing.fill,
        opset=graph.opset_imports[""],
    )
    start = onnx_ir.from_onnx_text(text).graph
    for value in onnx_ir.convenience.create_value_mapping(start).values():
        value.name = f"preprocessing_{value.name}"
    nodes = list(start)
    image = start.inputs.pop()
    pixels = start.outputs.pop()
    start.remove(nodes)
    graph.insert_before(graph[0], nodes)
    onnx_ir.convenience.replace_all_uses_with(graph.inputs[0], pixels)
    image.name = "image"
    graph.inputs[0] = image
