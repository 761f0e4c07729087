"""Published models from the Hugging Face Hub."""

import json
from pathlib import Path

import pytest
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download

import vitpe
from tests.support.builders import assert_same_outputs

pytestmark = pytest.mark.hub


def require_repository(repository):
    try:
        hf_hub_download(repository, "config.json")
    except Exception as error:
        pytest.skip(f"cannot get {repository}: {type(error).__name__}")
    return repository


@torch.no_grad()
def test_googles_vit_matches_transformers(cli):
    name = require_repository("google/vit-base-patch16-224")
    model = vitpe.load(name)
    oracle = transformers.ViTForImageClassification.from_pretrained(name).eval()
    for size in [(224, 224), (96, 160)]:
        images = torch.randn(1, 3, *size)
        expected = oracle(images, interpolate_pos_encoding=True).logits
        assert_same_outputs(model(images), expected)
    assert model.spec.classes[217] == "n02102040"
    assert model.spec.preprocessing.crop_mode == "squash"
    cli("export", name, "--size", "96x160", "--method", "bicubic", "--out", "exported")
    assert_same_outputs(timm.create_model("local-dir:exported", pretrained=True).eval()(images), expected)


@torch.no_grad()
def test_dinov2_matches_transformers():
    name = require_repository("facebook/dinov2-small")
    model = vitpe.load(name)
    oracle = transformers.AutoModel.from_pretrained(name).eval()
    assert model.spec.size == (224, 224)
    assert model.position.grid == (37, 37)
    assert model.spec.preprocessing.crop_pct == 0.875
    for size in [(224, 224), (168, 224)]:
        images = torch.randn(1, 3, *size)
        assert_same_outputs(model(images), oracle(images).pooler_output)


def test_whispers_two_tables(cli):
    cli("inspect", require_repository("openai/whisper-tiny"), "--out", "report")
    table = json.loads(Path("report/table.json").read_text())
    assert table["shape"] == [448, 384]
    assert table["other_tables"][0]["shape"] == [1500, 384]
    assert table["neighbour_similarity"] > table["mean_similarity"]
