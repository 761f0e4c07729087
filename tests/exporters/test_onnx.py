"""The ONNX format. Tracing a graph takes seconds, so only one test that does it is in the default run."""

import json
import random
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import vitpe
from tests.support.builders import assert_same_outputs, tiny_vit
from tests.support.predictions import (
    RESIZE_TOLERANCE,
    assert_same_predictions,
    make_input_sensitive,
    predict_with_cli,
    save_as_checkpoint,
    write_random_images,
)
from vitpe.preprocessing import Preprocessing


def run_in_onnxruntime(path, images):
    session = onnxruntime.InferenceSession(path)
    input_name = session.get_inputs()[0].name
    return torch.from_numpy(session.run(None, {input_name: images.numpy()})[0])


def test_the_graph_takes_any_batch_size_and_describes_itself(cli, trained):
    outcome = cli("export", trained, "--format", "onnx", "--size", "16x24", "--out", "a")
    assert "onnxruntime's outputs differ" in outcome.out
    session = onnxruntime.InferenceSession("a/model.onnx")
    assert [(value.name, value.shape) for value in session.get_inputs()] == [("images", ["batch", 3, 16, 24])]
    assert [(value.name, value.shape) for value in session.get_outputs()] == [("logits", ["batch", 3])]

    model = vitpe.load(trained)
    for batch_size in (1, 5):
        images = torch.randn(batch_size, 3, 16, 24)
        assert_same_outputs(run_in_onnxruntime("a/model.onnx", images), model(images))

    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["classes"] == ["across", "down", "plain"]
    assert metadata["size"] == [16, 24]
    assert Preprocessing(**metadata["preprocessing"]) == model.preprocessing

    # The table is baked in, and no stack trace is left.
    assert "Resize" not in {node.op_type for node in onnx.load("a/model.onnx").graph.node}
    content = b"".join(path.read_bytes() for path in Path("a").iterdir())
    assert not re.search(rb"\.py\b|site-packages", content)


def test_a_missing_extra_is_named(cli, trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert 'pip install ".[onnx]"' in cli.refusal("export", trained, "--format", "onnx", "--out", "a")


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_options",
    [
        {"position": "none", "scheme": {"relative": "rope", "rope": "mixed"}},
        {"position": "learned_2d", "scheme": {"relative": "alibi"}},
        {"position": "none", "scheme": {"relative": "bias"}},
        {"name": "eva02_tiny_patch14_224", "classes": ()},
    ],
    ids=["rope", "alibi", "bias", "eva"],
)
def test_the_graph_holds_relative_positions(model_options):
    model = tiny_vit(**model_options, depth=1)
    images = torch.randn(4, 3, 24, 12)
    vitpe.export(model, "a", "onnx", size=(24, 12))
    assert_same_outputs(run_in_onnxruntime("a/model.onnx", images), model(images))


@pytest.mark.slow
@pytest.mark.parametrize(
    "preprocessing",
    [
        {},
        {"crop_mode": "border", "crop_pct": 0.9, "mean": (0.4,), "std": (0.3,)},
        {"transparency": "ignored", "crop_pct": 1.3},
    ],
)
def test_a_graph_with_preprocessing_needs_only_a_decoded_image(cli, preprocessing):
    model = tiny_vit((16, 24), scheme={"preprocessing": Preprocessing(**preprocessing)}, depth=1)
    checkpoint = save_as_checkpoint(make_input_sensitive(model))
    cli("export", checkpoint, "--format", "onnx", "--with_preprocessing", "--out", "a")
    onnx.checker.check_model("a/model.onnx", full_check=True)
    session = onnxruntime.InferenceSession("a/model.onnx")
    assert [(value.name, value.type, value.shape) for value in (*session.get_inputs(), *session.get_outputs())] == [
        ("image", "tensor(uint8)", ["height", "width", "channels"]),
        ("probabilities", "tensor(float)", [3]),
    ]

    files = write_random_images(random.Random(0), "images", ("jpeg", "transparent", "grey", "grey and alpha") * 3)
    for index, size in enumerate([(1, 1), (900, 700), (3, 200)]):
        path = f"images/extreme{index}.png"
        Image.open(files[0]).resize(size).save(path)
        files.append(path)
    outputs = [session.run(None, {"image": np.atleast_3d(Image.open(file))})[0] for file in files]
    predictions = [dict(zip("abc", row, strict=True)) for row in outputs]
    assert_same_predictions(predict_with_cli(cli, checkpoint, files), predictions, RESIZE_TOLERANCE)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(("size", "grid", "dynamo"), [(24, (6, 6), True), (None, (4, 4), True), (None, (4, 4), False)])
def test_torch_onnx_export_takes_a_loaded_model(trained, size, grid, dynamo):
    model = vitpe.load(trained, size=size)
    assert model.position.grid == grid
    images = torch.randn(2, 3, 24, 24)
    torch.onnx.export(model, (images,), "a.onnx", dynamo=dynamo, verbose=False)
    assert_same_outputs(run_in_onnxruntime("a.onnx", images), vitpe.load(trained)(images))


@pytest.mark.slow
def test_a_folder_holds_one_model_and_a_changed_graph_is_refused(cli, trained):
    cli("export", trained, "--format", "onnx", "--out", "a")
    assert "already holds model.onnx" in cli.refusal("export", trained, "--out", "a")
    cli("export", "a", "--out", "b")
    assert "top-1 accuracy" in Path("b/README.md").read_text()
    assert "already holds config.json" in cli.refusal("export", trained, "--format", "onnx", "--out", "b")

    onnx_model = onnx.load("a/model.onnx")
    largest_weight = max(onnx_model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    largest_weight.raw_data = bytes(len(largest_weight.raw_data))
    onnx.save(onnx_model, "changed.onnx")
    assert "weights have changed" in cli.refusal("export", "changed.onnx", "--out", "c")

    del onnx_model.metadata_props[:]
    onnx.save(onnx_model, "foreign.onnx")
    assert "is an ONNX model" in cli.refusal("export", "foreign.onnx", "--out", "c")
