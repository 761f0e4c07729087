"""What the Hugging Face Hub's client gives, with no network."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants, errors

import vitpe
from tests.support.builders import assert_same_outputs, shake
from vitpe.checkpoints import files
from vitpe.errors import UserError

COMMIT = "0" * 40


@pytest.fixture
def cached(monkeypatch):
    """owner/pets in the cache, with no preprocessor_config.json, and the client offline."""
    home = Path("hub/models--owner--pets").absolute()
    config = transformers.ViTConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    oracle = shake(transformers.ViTForImageClassification(config), 0.03)
    oracle.save_pretrained(home / "snapshots" / COMMIT)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return home, oracle


def test_a_cached_model_loads_without_its_preprocessing_only_if_it_is_known_to_have_none(cached, capsys):
    home, oracle = cached
    with pytest.raises(UserError, match=r"has no preprocessor_config\.json"):
        vitpe.load("owner/pets")
    (home / ".no_exist" / COMMIT).mkdir(parents=True)
    (home / ".no_exist" / COMMIT / "preprocessor_config.json").touch()
    images = torch.randn(1, 3, 32, 32)
    assert_same_outputs(vitpe.load("owner/pets")(images), oracle(images).logits)
    assert "Assumed" in capsys.readouterr().err


def test_a_model_that_is_not_cached_blames_the_connection(cached):
    shutil.rmtree(cached[0])
    with pytest.raises(UserError, match="Check the connection"):
        vitpe.load("owner/pets")


@pytest.mark.parametrize("source", ["owner/pets@v2", "vit_tiny_patch16_224.augreg_in21k"])
@pytest.mark.parametrize(
    ("kind", "words"),
    [(errors.GatedRepoError, "is gated"), (errors.RepositoryNotFoundError, "has no such repository")],
)
def test_a_refusal_names_its_cause(kind, words, source, monkeypatch):
    def refuse(*args, **kwargs):
        raise kind.__new__(kind)

    monkeypatch.setattr(files, "hf_hub_download", refuse)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", refuse)
    with pytest.raises(UserError, match=words):
        vitpe.load(source)
