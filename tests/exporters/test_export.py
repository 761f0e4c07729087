"""What every format shares. Its card's code, and the export loaded again, both predict as the source does."""

import random
from pathlib import Path

import imagecodecs
import numpy as np
import pytest

import vitpe
from tests.support.builders import tiny_vit
from tests.support.predictions import (
    CLASS_NAMES,
    IMAGE_KINDS,
    RESIZE_TOLERANCE,
    assert_same_predictions,
    make_input_sensitive,
    predict_with_card,
    predict_with_cli,
    random_smooth_image,
    run_card,
    save_as_checkpoint,
    write_random_images,
    write_random_tiffs,
)
from vitpe.errors import UserError
from vitpe.preprocessing import Preprocessing

FORMAT_OPTIONS = {
    "timm": {},
    "transformers": {"format": "transformers"},
    "onnx": {"format": "onnx"},
    "onnx with preprocessing": {"format": "onnx", "with_preprocessing": True},
}
# Each is a number of channels and a value range.
INPUT_KINDS = [
    (3, None),
    (3, None),
    (3, None),
    (3, None),
    (1, None),
    (5, None),
    (3, (100, 4000)),
    (1, (0, 4095)),
    (5, (0, 10_000)),
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def random_model(rng, channels, value_range):
    preprocessing = Preprocessing(
        mean=[rng.uniform(0.2, 0.7) for _ in range(channels)],
        std=[rng.uniform(0.2, 0.5) for _ in range(channels)],
        crop_pct=rng.choice([1.0, 0.9, 0.83, 1.2]),
        crop_mode=rng.choice(["center", "center", "center", "squash", "border"]),
        interpolation=rng.choice(["bicubic"] * 5 + ["bilinear"] * 3 + ["nearest", "lanczos", "box"]),
        value_range=value_range,
        orientation=rng.choice(["upright", "upright", "stored"]),
        transparency=rng.choice(["white", "white", "ignored"]),
        crop_rounding=rng.choice(["nearest", "nearest", "down"]),
    )
    timm_args = rng.choice([{}, {}, {"global_pool": "avg"}, {"reg_tokens": 1}])
    # transformers holds a mean pool or registers only at a square size.
    size = (16, 16) if timm_args else rng.choice([(16, 16), (16, 24), (20, 12)])
    scheme = {"preprocessing": preprocessing, "multi_label": rng.random() < 0.3, "method": rng.choice(["timm", "dino"])}
    classes = tuple(rng.sample(CLASS_NAMES, rng.choice([1, 2, 5])))
    return make_input_sensitive(tiny_vit(size, classes=classes, scheme=scheme, depth=1, **timm_args))


def write_input_files(rng, channels, value_range):
    is_gray_or_rgb = channels in (1, 3)
    files = []
    if is_gray_or_rgb:
        kinds = IMAGE_KINDS if value_range else (*IMAGE_KINDS, "16 bits")
        files += write_random_images(rng, "images", kinds)
    if value_range or not is_gray_or_rgb:
        files += write_random_tiffs(rng, "images", channels, value_range)
    if value_range and is_gray_or_rgb:
        for png_channels in sorted({1, channels}):
            values = value_range[0] + np.ptp(value_range) * random_smooth_image(rng, png_channels)
            path = f"images/16_bit_{png_channels}.png"
            Path(path).write_bytes(imagecodecs.png_encode(values.astype(np.uint16).squeeze()))
            files.append(path)
    return files


def input_and_output_settings(model):
    fields = ("size", "preprocessing", "classes", "descriptions", "multi_label", "class_order", "method")
    return {field: getattr(model.spec, field) for field in fields}


@pytest.mark.parametrize(
    ("format_name", "min_accepted"),
    [("timm", 9), ("transformers", 6), slow("onnx", 9), slow("onnx with preprocessing", 4)],
)
def test_the_card_and_the_reloaded_export_predict_as_the_source_does(cli, format_name, min_accepted):
    options = FORMAT_OPTIONS[format_name]
    card_tolerance = RESIZE_TOLERANCE if options.get("with_preprocessing") else 1e-3
    num_accepted = 0
    for index, (channels, value_range) in enumerate(INPUT_KINDS):
        rng = random.Random(f"{format_name} {index}")
        model = random_model(rng, channels, value_range)
        folder = f"export{index}"
        try:
            vitpe.export(model, folder, **options)
        except UserError as error:
            # A format may refuse a model, but none that it accepts may fail verification.
            assert "differ" not in str(error)
            assert not Path(folder).exists()
            continue
        num_accepted += 1
        files = write_input_files(rng, channels, value_range)
        expected = predict_with_cli(cli, save_as_checkpoint(model), files)
        assert_same_predictions(predict_with_card(folder, files), expected, card_tolerance)
        assert_same_predictions(predict_with_cli(cli, folder, files), expected, 1e-4)
        assert input_and_output_settings(vitpe.load(folder)) == input_and_output_settings(model)
    assert num_accepted >= min_accepted


@pytest.mark.parametrize("format_name", ["timm", "transformers", slow("onnx"), slow("onnx with preprocessing")])
def test_the_card_gives_the_features_of_a_model_with_no_head(cli, format_name):
    vitpe.export(tiny_vit(classes=(), depth=1), "a", **FORMAT_OPTIONS[format_name])
    (file,) = write_random_images(random.Random(0), "images", ["turned"])
    cli("predict", "a", file, "--embeddings", "a.npz")
    assert np.allclose(run_card("a", file)["outputs"], np.load("a.npz")["features"][0], atol=5e-3)


@pytest.mark.parametrize("format_name", ["timm", "transformers", slow("onnx")])
def test_class_descriptions_and_the_order_of_unnamed_classes_are_kept(format_name):
    described = tiny_vit(scheme={"descriptions": {"a": "Apple", "c": "Cherry"}}, depth=1)
    ordered = tiny_vit(classes=("LABEL_0", "LABEL_1"), scheme={"class_order": "natural"}, depth=1)
    for folder, model in (("a", described), ("b", ordered)):
        vitpe.export(model, folder, format_name)
        assert input_and_output_settings(vitpe.load(folder)) == input_and_output_settings(model)


def test_a_thousand_unnamed_outputs_stay_unnamed():
    model = tiny_vit(classes=tuple(f"LABEL_{index}" for index in range(1000)))
    assert vitpe.load(vitpe.export(model, "a")).classes == model.classes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "transformers", "preprocessing": {"interpolation": "hamming"}}, "hamming"),
        ({"format": "onnx", "with_preprocessing": True, "preprocessing": {"value_range": [0, 4095]}}, "value_range"),
        ({"with_preprocessing": True}, "--format onnx"),
        ({"table_only": True, "format": "onnx"}, "one format"),
        ({"table_only": True, "temperature": 1.1}, "more than the table"),
        ({"method": "patch", "span": 8}, "do not apply to patch"),
        ({"method": "timm", "calibration": "photos"}, "do not apply to timm"),
    ],
)
def test_unsupported_options_are_refused_before_anything_is_written(options, message):
    with pytest.raises(UserError, match=message):
        vitpe.export(tiny_vit(), "a", **options)
    assert not Path("a").exists()


def test_a_misspelt_format_gets_a_suggestion(cli, trained):
    assert "Did you mean onnx?" in cli.refusal("export", trained, "--format", "onx", "--out", "a")


def test_an_export_holds_no_private_path_yet_finds_its_data(cli, trained, stripes, tmp_path, monkeypatch):
    cli("finetune", trained, "--trainer.max_steps", 1, "--sweep.sizes", "[16]", "--out", tmp_path / "tuned")
    vitpe.export(tmp_path / "tuned", "a")
    assert "a fine-tune of trained" in Path("a/README.md").read_text()
    content = b"".join(path.read_bytes() for path in Path("a").iterdir())
    for private_path in (tmp_path, stripes, trained):
        assert str(private_path.parent).encode() not in content
    assert vitpe.evaluate("a", sizes=[16], methods=["timm"]).dataset == "stripes"

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert "'stripes', on another machine" in cli.refusal("eval", "a")
    assert vitpe.evaluate("a", stripes, sizes=[16], methods=["timm"]).images == 60
