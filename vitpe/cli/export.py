"""Write a model for stock timm, ONNX or transformers, with the position embedding baked in for one size.

examples:
  vitpe export runs/quickstart --out exported --size 48
  python -c 'import timm; timm.create_model("local-dir:exported", pretrained=True)'
  vitpe export google/vit-base-patch16-224 --out vit96 --size 96
  vitpe export runs/quickstart --out served --format onnx --with_preprocessing
"""

from typing import TYPE_CHECKING

from vitpe.cli.parser import CALIBRATION_HELP, METHOD_HELP, NATIVE_SIZE_HELP, SIZE_HELP, SOURCE_HELP, CommandParser
from vitpe.data.config import PreprocessingConfig
from vitpe.utils.console import show

if TYPE_CHECKING:
    from vitpe.exporters.export import Export


def run(arguments: list[str]) -> None:
    """Run `vitpe export`."""
    options = build_parser().parse(arguments)
    # Imported here, so that --help does not load torch.
    from vitpe.exporters.export import export

    source = options.pop("source")
    architecture = options.pop("model", None)
    preprocessing = options.pop("data", None)
    exported = export(source, architecture=architecture, preprocessing=preprocessing, **options)
    _print_summary(exported, options.get("format", "timm"))


def build_parser() -> CommandParser:
    """Return the parser of `vitpe export`."""
    # `rescale` resizes the images and not the model, so it cannot be exported.
    method_help = METHOD_HELP.replace(", patch or rescale", " or patch")
    parser = CommandParser("export", "SOURCE --out FOLDER", __doc__)
    parser.add("source", SOURCE_HELP)
    parser.add("--out", "The folder to write. With --table_only, a .safetensors file will do.", required=True)
    parser.add("--format", "timm, onnx or transformers. By default, timm.")
    parser.add("--with_preprocessing", "For onnx: take a decoded image, and give probabilities.", action="store_true")
    parser.add("--size", f"{SIZE_HELP} By default, the source's native size.")
    parser.add("--method", f"{method_help} By default, auto.")
    parser.add("--span", "As vitpe eval reports it for auto: the grid to which the table is resized before its crop.")
    parser.add("--temperature", "As vitpe eval reports it for auto: a factor on the attention logits.", type=float)
    parser.add("--calibration", CALIBRATION_HELP)
    parser.add("--score_on", "A labelled dataset on which to score the exported model, for its card.")
    parser.add("--table_only", "Write only the table and its grid, for vitpe.load_table.", action="store_true")
    parser.add("--native_size", NATIVE_SIZE_HELP, common=False)
    parser.add_model_options()
    parser.add_section(PreprocessingConfig, "data")
    return parser


def _print_summary(exported: "Export", format_name: str) -> None:
    """Print what was written, how closely it matches the model, and a line of Python that opens it."""
    path = str(exported.path)
    is_table_only = exported.difference is None
    if is_table_only:
        show(f"Wrote {path}. Load it with: vitpe.load_table(timm_model, {path!r})")
        return

    if format_name == "timm":
        outputs = "Stock timm's outputs"
        model_name = f"local-dir:{path}"
        load_code = f"timm.create_model({model_name!r}, pretrained=True)"
    elif format_name == "onnx":
        outputs = "onnxruntime's outputs"
        onnx_path = str(exported.path / "model.onnx")
        load_code = f"onnxruntime.InferenceSession({onnx_path!r})"
    else:
        outputs = "transformers' outputs"
        load_code = _transformers_load_code(exported)
    show(f"Wrote {path}. {outputs} differ from vitpe's by {exported.difference:.0e} of the largest, on image files.")
    show("Its model card has the code that was checked. Open it with:")
    show(f"  {load_code}")


def _transformers_load_code(exported: "Export") -> str:
    path = str(exported.path)
    if not exported.classifies:
        return f"transformers.AutoModel.from_pretrained({path!r})"
    if not exported.takes_rgb:
        # A pipeline would turn each image into 8-bit RGB.
        return f"transformers.AutoModelForImageClassification.from_pretrained({path!r})"
    return f"transformers.pipeline('image-classification', model={path!r})"
