"""Write a model for stock timm, ONNX or transformers, with the table baked in for one size.

examples:
  vitpe export runs/quickstart --out exported --size 48
  python -c 'import timm; timm.create_model("local-dir:exported", pretrained=True)'
  vitpe export google/vit-base-patch16-224 --out vit96 --size 96
  vitpe export runs/quickstart --out served --format onnx --with_preprocessing
"""

from vitpe.cli.parser import CALIBRATION_HELP, METHOD_HELP, NATIVE_SIZE_HELP, SIZE_HELP, SOURCE_HELP, CommandParser
from vitpe.data.config import PreprocessingConfig
from vitpe.utils.console import show


def run(arguments: list[str]) -> None:
    parser = CommandParser("export", "SOURCE --out FOLDER", __doc__)
    parser.add("source", SOURCE_HELP)
    parser.add("--out", "The folder to write. With --table-only, a .safetensors file will do.", required=True)
    parser.add("--format", "timm, onnx or transformers. By default, timm.")
    parser.add("--with_preprocessing", "For onnx: take a decoded image, and give probabilities.", action="store_true")
    parser.add("--size", f"{SIZE_HELP} By default, the source's own.")
    parser.add("--method", f"{METHOD_HELP.replace(', patch or rescale', ' or patch')} By default, auto.")
    parser.add("--span", "As vitpe eval reports it for auto: the grid to which the table goes before it is cropped.")
    parser.add("--temperature", "As vitpe eval reports it for auto: a factor on the attention logits.", type=float)
    parser.add("--calibration", CALIBRATION_HELP)
    parser.add("--score_on", "A labelled data set on which to score the exported model, for its card.")
    parser.add("--table_only", "Write only the table and its grid, for vitpe.load_table.", action="store_true")
    parser.add("--native_size", NATIVE_SIZE_HELP, common=False)
    parser.add_model_options()
    parser.add_section(PreprocessingConfig, "data")
    options = parser.parse(arguments)
    from vitpe.exporters.export import export

    named = {"architecture": options.pop("model", None), "preprocessing": options.pop("data", None)}
    written = export(options.pop("source"), **named | options)
    path, distance = written.path, written.difference
    if distance is None:
        show(f"Wrote {path}. Load it with: vitpe.load_table(timm_model, {str(path)!r})")
        return
    task = "AutoModel.from_pretrained("
    if written.classifies and written.takes_rgb:
        task = "pipeline('image-classification', model="
    elif written.classifies:
        task = "AutoModelForImageClassification.from_pretrained("
    runner, opening = {
        "timm": ("Stock timm's", f"timm.create_model({f'local-dir:{path}'!r}, pretrained=True)"),
        "onnx": ("onnxruntime's", f"onnxruntime.InferenceSession({str(path / 'model.onnx')!r})"),
        "transformers": ("transformers'", f"transformers.{task}{str(path)!r})"),
    }[options.get("format", "timm")]
    show(f"Wrote {path}. {runner} outputs differ from vitpe's by {distance:.0e} of the largest, on image files.")
    show("Its model card has the code that was checked. Open it with:")
    show(f"  {opening}")
