"""What the Hugging Face Hub's client gives, with no network."""

import shutil
from pathlib import Path

import pytest
import timm
import torch
import transformers
from huggingface_hub import constants, errors

import vitpe
from tests.support.builders import assert_same_outputs, save_timm, shake
from tests.support.predictions import HF_VISION_CONFIG
from vitpe.errors import UserError

COMMIT = "0" * 40


@pytest.fixture
def cached(monkeypatch):
    """owner/pets in the cache, with no preprocessor_config.json, and the client offline."""
    repo_cache = Path("hub/models--owner--pets").absolute()
    config = transformers.ViTConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    oracle = shake(transformers.ViTForImageClassification(config), 0.03)
    oracle.save_pretrained(repo_cache / "snapshots" / COMMIT)
    (repo_cache / "refs").mkdir()
    (repo_cache / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repo_cache.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return repo_cache, oracle


def test_a_cached_model_loads_without_its_preprocessing_only_if_it_is_known_to_have_none(cached, capsys):
    repo_cache, oracle = cached
    with pytest.raises(UserError, match=r"has no preprocessor_config\.json"):
        vitpe.load("owner/pets")
    (repo_cache / ".no_exist" / COMMIT).mkdir(parents=True)
    (repo_cache / ".no_exist" / COMMIT / "preprocessor_config.json").touch()
    images = torch.randn(1, 3, 32, 32)
    assert_same_outputs(vitpe.load("owner/pets")(images), oracle(images).logits)
    assert "Assumed" in capsys.readouterr().err


def test_a_model_that_is_not_cached_blames_the_connection(cached):
    repo_cache, _ = cached
    shutil.rmtree(repo_cache)
    with pytest.raises(UserError, match="Check the connection"):
        vitpe.load("owner/pets")


@pytest.mark.parametrize("source", ["owner/pets@v2", "vit_tiny_patch16_224.augreg_in21k"])
@pytest.mark.parametrize(
    ("error_class", "phrase"),
    [(errors.GatedRepoError, "is gated"), (errors.RepositoryNotFoundError, "has no such repository")],
)
def test_a_refusal_names_its_cause(error_class, phrase, source, monkeypatch):
    def refuse(*args, **kwargs):
        raise error_class.__new__(error_class)

    monkeypatch.setattr("vitpe.checkpoints.folder.hf_hub_download", refuse)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", refuse)
    with pytest.raises(UserError, match=phrase):
        vitpe.load(source)


def test_a_timm_name_and_a_hub_id_load_pretrained_weights(monkeypatch):
    oracle = shake(timm.create_model("test_vit.r160_in1k"), 0.02)
    folder = Path(save_timm(oracle, "folder"))

    def download(repo_id, filename, **_):
        if not (folder / filename).exists():
            raise errors.EntryNotFoundError(filename)
        return str(folder / filename)

    monkeypatch.setattr("vitpe.checkpoints.folder.hf_hub_download", download)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    images = torch.randn(1, 3, 160, 160)
    for source in ("test_vit.r160_in1k", "hf-hub:timm/test_vit.r160_in1k", "timm/test_vit.r160_in1k"):
        assert_same_outputs(vitpe.load(source)(images), oracle(images))


def test_a_transformers_id_is_fetched_with_its_shards_and_class_names(monkeypatch):
    config = transformers.ViTConfig(**HF_VISION_CONFIG, intermediate_size=50, id2label={0: "cat", 1: "dog"})
    transformers.ViTForImageClassification(config).save_pretrained("folder", max_shard_size="20KB")

    def download(repository, name, revision):
        if not Path("folder", name).exists():
            raise errors.EntryNotFoundError(name)
        return f"folder/{name}"

    monkeypatch.setattr("vitpe.checkpoints.folder.hf_hub_download", download)
    assert vitpe.load("owner/pets").spec.classes == ("cat", "dog")
