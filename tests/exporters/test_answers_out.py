"""For each way out, the card's code and the export opened again both give what `vitpe predict` gives."""

import random
import sys
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import onnx
import onnxruntime
import pytest
import transformers
from PIL import Image

import vitpe
from tests.support.answers import (
    NAMES,
    ORDINARY,
    RESIZE_TOLERANCE,
    assert_same_answers,
    card_answers,
    draw_classifier,
    draw_ordinary_files,
    draw_shades,
    draw_tiffs,
    pipeline_answers,
    predicted,
    run_card,
    sharpen,
)
from tests.support.builders import own_trainer, tiny_vit
from vitpe.errors import UserError
from vitpe.exporters import check
from vitpe.preprocessing import Preprocessing

WAYS = {
    "timm": {},
    "transformers": {"format": "transformers"},
    "onnx": {"format": "onnx"},
    "onnx with preprocessing": {"format": "onnx", "with_preprocessing": True},
}


def draw_model(rng, channels, value_range):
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
    pool = rng.choice([{}, {}, {"global_pool": "avg"}, {"reg_tokens": 1}])
    size = (16, 16) if pool else rng.choice([(16, 16), (16, 24), (20, 12)])
    scheme = {"preprocessing": preprocessing, "multi_label": rng.random() < 0.3, "method": rng.choice(["timm", "dino"])}
    classes = tuple(rng.sample(NAMES, rng.choice([1, 2, 5])))
    return sharpen(tiny_vit(size, classes=classes, scheme=scheme, depth=1, **pool))


def draw_files(rng, channels, value_range):
    files = []
    if channels in (1, 3):
        files += draw_ordinary_files(rng, "images", ORDINARY if value_range else (*ORDINARY, "16 bits"))
    if value_range or channels not in (1, 3):
        files += draw_tiffs(rng, "images", channels, value_range)
    if value_range and channels in (1, 3):
        for bands in {1, channels}:
            values = value_range[0] + np.ptp(value_range) * draw_shades(rng, bands)
            files.append(f"images/deep{bands}.png")
            Path(files[-1]).write_bytes(imagecodecs.png_encode(values.astype(np.uint16).squeeze()))
    return files


def save(model):
    trainer = own_trainer()
    trainer.strategy.connect(vitpe.Classifier(model, multi_label=model.spec.multi_label))
    trainer.save_checkpoint("model.ckpt")
    return "model.ckpt"


def ends_of(model):
    fields = ("size", "preprocessing", "classes", "descriptions", "multi_label", "class_order", "method")
    return {key: getattr(model.spec, key) for key in fields}


@pytest.mark.parametrize(
    ("way", "least_accepted"), [("timm", 9), ("transformers", 6), ("onnx", 9), ("onnx with preprocessing", 4)]
)
def test_the_card_and_the_reopened_export_answer_as_predict(cli, way, least_accepted):
    inputs = [(3, None)] * 4 + [(1, None), (5, None), (3, (100, 4000)), (1, (0, 4095)), (5, (0, 10_000))]
    accepted = 0
    for number, (channels, value_range) in enumerate(inputs):
        rng = random.Random(f"{way} {number}")
        model = draw_model(rng, channels, value_range)
        folder = f"export{number}"
        try:
            vitpe.export(model, folder, **WAYS[way])
        except UserError as error:
            assert "differ" not in str(error) and not Path(folder).exists()
            continue
        accepted += 1
        files = draw_files(rng, channels, value_range)
        ours = predicted(cli, save(model), files)
        assert_same_answers(card_answers(folder, files), ours, RESIZE_TOLERANCE if "with" in way else 1e-3)
        assert_same_answers(predicted(cli, folder, files), ours, 1e-4)
        assert ends_of(vitpe.load(folder)) == ends_of(model)
    assert accepted >= least_accepted


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"crop_mode": "border", "crop_pct": 0.9, "mean": (0.4,), "std": (0.3,)},
        {"transparency": "ignored", "crop_pct": 1.3},
    ],
)
def test_onnx_with_preprocessing_needs_only_a_decoded_image(cli, how):
    model = sharpen(tiny_vit((16, 24), scheme={"preprocessing": Preprocessing(**how)}, depth=1))
    cli("export", save(model), "--format", "onnx", "--with_preprocessing", "--out", "a")
    onnx.checker.check_model("a/model.onnx", full_check=True)
    session = onnxruntime.InferenceSession("a/model.onnx")
    assert [(each.name, each.type, each.shape) for each in (*session.get_inputs(), *session.get_outputs())] == [
        ("image", "tensor(uint8)", ["height", "width", "channels"]),
        ("probabilities", "tensor(float)", [3]),
    ]
    files = draw_ordinary_files(random.Random(0), "images", ("jpeg", "transparent", "grey", "grey and alpha") * 3)
    for number, shape in enumerate([(1, 1), (900, 700), (3, 200)]):
        files.append(f"images/odd{number}.png")
        Image.open(files[0]).resize(shape).save(files[-1])
    outputs = [session.run(None, {"image": np.atleast_3d(Image.open(file))})[0] for file in files]
    theirs = [dict(zip("abc", row, strict=True)) for row in outputs]
    assert_same_answers(predicted(cli, "model.ckpt", files), theirs, RESIZE_TOLERANCE)


@pytest.mark.parametrize("way", WAYS)
def test_the_card_gives_the_features_of_a_model_with_no_head(cli, way):
    model = tiny_vit(classes=(), depth=1)
    vitpe.export(model, "a", **WAYS[way])
    (file,) = draw_ordinary_files(random.Random(0), "images", ["turned"])
    cli("predict", "a", file, "--embeddings", "a.npz")
    assert np.allclose(run_card("a", file)["outputs"], np.load("a.npz")["features"][0], atol=5e-3)


@pytest.mark.parametrize("family", ["Dinov2", "Dinov2WithRegisters"])
def test_dinov2s_classifier_goes_where_it_fits(cli, stripes, family):
    rng = random.Random(2)
    source = draw_classifier(rng, family, labels=3)
    assert not source.config.use_swiglu_ffn
    source.config.layer_norm_eps = 1e-6
    source.save_pretrained("model")
    transformers.BitImageProcessor(size={"shortest_edge": 19}, crop_size=16).save_pretrained("model")
    files = draw_ordinary_files(rng, "images", ("jpeg", "turned", "transparent"))
    theirs = pipeline_answers(files, model="model")
    cli("export", "model", "--format", "transformers", "--out", "a")
    assert_same_answers(pipeline_answers(files, model="a"), theirs, 1e-4)
    assert "--format transformers or onnx" in cli.refusal("export", "model", "--out", "b")
    cli("export", "model", "--model.classes", "[]", "--out", "b")
    assert vitpe.load("b").classes == ()
    cli(
        "finetune",
        "model",
        "--data.dataset",
        stripes,
        "--trainer.max_steps",
        1,
        "--sweep.sizes",
        "[16]",
        "--out",
        "run",
    )
    cli("export", "run", "--out", "c")
    assert vitpe.load("c").preprocessing.transparency == "white"


@pytest.mark.parametrize("way", ["timm", "transformers", "onnx"])
def test_descriptions_and_an_order_with_no_names_travel(way):
    described = tiny_vit(scheme={"descriptions": {"a": "Apple", "c": "Cherry"}}, depth=1)
    ordered = tiny_vit(classes=("LABEL_0", "LABEL_1"), scheme={"class_order": "natural"}, depth=1)
    for folder, model in (("a", described), ("b", ordered)):
        vitpe.export(model, folder, way)
        assert ends_of(vitpe.load(folder)) == ends_of(model)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_line_that_export_prints_runs(cli, channels):
    model = tiny_vit(scheme={"preprocessing": Preprocessing().with_channels(channels)})
    line = cli("export", save(model), "--format", "transformers", "--out", "a").out.splitlines()[-1]
    opened = eval(line.strip(), {"transformers": transformers})
    (file,) = draw_ordinary_files(random.Random(0), "images", ["grey"])
    if channels == 3:
        assert len(opened(file)) == 3
    else:
        assert opened(
            **transformers.AutoImageProcessor.from_pretrained("a")(Image.open(file), return_tensors="pt")
        ).logits.shape == (1, 3)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"format": "transformers", "preprocessing": {"interpolation": "hamming"}}, "hamming"),
        ({"format": "onnx", "with_preprocessing": True, "preprocessing": {"value_range": [0, 4095]}}, "value_range"),
        ({"with_preprocessing": True}, "--format onnx"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_before_it_is_written(keys, named):
    with pytest.raises(UserError, match=named):
        vitpe.export(tiny_vit(), "a", **keys)
    assert not Path("a").exists()


@pytest.mark.parametrize("change", [{"orientation": "stored"}, {"transparency": "ignored"}, None])
def test_the_check_goes_from_the_file_to_the_probability(monkeypatch, change):
    write_code = check.prediction_code

    def wrong_code(model, *arguments):
        wrong = model.shallow_copy()
        wrong.spec = replace(
            model.spec, preprocessing=replace(model.preprocessing, **change or {}), multi_label=not change
        )
        return write_code(wrong, *arguments)

    monkeypatch.setattr(check, "prediction_code", wrong_code)
    with pytest.raises(UserError, match="nothing was written"):
        vitpe.export(sharpen(tiny_vit()), "a")
    assert not Path("a").exists()


def test_a_folder_holds_one_model_and_a_changed_onnx_file_is_named(cli, trained):
    cli("export", trained, "--format", "onnx", "--out", "a")
    assert "already holds model.onnx" in cli.refusal("export", trained, "--out", "a")
    cli("export", "a", "--out", "b")
    assert "top-1 accuracy" in Path("b/README.md").read_text()
    assert "already holds config.json" in cli.refusal("export", trained, "--format", "onnx", "--out", "b")

    graph = onnx.load("a/model.onnx")
    largest = max(graph.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    largest.raw_data = bytes(len(largest.raw_data))
    onnx.save(graph, "changed.onnx")
    assert "weights have changed" in cli.refusal("export", "changed.onnx", "--out", "c")
    del graph.metadata_props[:]
    onnx.save(graph, "foreign.onnx")
    assert "is an ONNX model" in cli.refusal("export", "foreign.onnx", "--out", "c")


def test_a_confident_sigmoid_passes_the_check():
    model = tiny_vit(scheme={"multi_label": True}, depth=1)
    model.backbone.head.bias.data[0] = -20
    assert vitpe.export(model, "a", "onnx", with_preprocessing=True).difference < 1e-3


def test_a_deep_model_exports_without_the_extra_for_deep_pngs(monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    assert vitpe.export(tiny_vit(), "a", preprocessing={"value_range": [0, 4095]}).difference < 1e-3


def test_a_thousand_unnamed_outputs_stay_unnamed():
    model = tiny_vit(classes=tuple(f"LABEL_{index}" for index in range(1000)))
    assert vitpe.load(vitpe.export(model, "a")).classes == model.classes
