import json
import re
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from tests.support.builders import column, save_timm, tiny_timm
from vitpe.checkpoints.load import read_source

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SMALL | {"max_position_embeddings": 24}
WHISPER = {
    **{"vocab_size": 50, "d_model": 16, "max_source_positions": 30, "max_target_positions": 24, "pad_token_id": 0},
    **{f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")},
}
MODELS = {
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT)), [24], 0),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT, intermediate_size=8)), [24], 0),
    "distilbert": (lambda: hf.DistilBertForMaskedLM(hf.DistilBertConfig(**TEXT, hidden_dim=8)), [24], 0),
    "roberta": (lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**TEXT, intermediate_size=8)), [22], 2),
    "opt": (lambda: hf.OPTForCausalLM(hf.OPTConfig(**TEXT, ffn_dim=8)), [24], 2),
    "whisper": (lambda: hf.WhisperForConditionalGeneration(hf.WhisperConfig(**WHISPER)), [24], 0),
}


def inspected(cli, source, *flags):
    cli("inspect", source, "--out", "report", *flags)
    return json.loads(Path("report/table.json").read_text())


@pytest.fixture
def no_page(monkeypatch):
    """Drawing takes most of the time, and other tests cover it."""
    monkeypatch.setattr("vitpe.analysis.table_files.write_page", lambda *args, **kwargs: None)


@pytest.mark.parametrize("kind", MODELS)
def test_text_and_speech_tables_are_counted_as_transformers_counts(cli, kind, no_page):
    build, grid, offset = MODELS[kind]
    model = build()
    # As older releases saved it: with buffers, and with the tied output layer a second time.
    model.config.save_pretrained("model")
    stored = {key: value.clone() for key, value in model.state_dict().items()}
    stored |= {"transformer.h.0.attn.bias": torch.ones(1, 1, 24, 24), "embeddings.position_ids": torch.arange(24)}
    save_file(stored, "model/model.safetensors")
    table = inspected(cli, "model")
    assert (table["format"], table["grid"], table["prefix_rows"]) == (1, grid, offset)
    assert table["shape"] == list(model.state_dict()[table["name"]].shape) == [grid[0] + offset, 16]
    assert table["parameter_fraction"] == (grid[0] + offset) * 16 / model.num_parameters()
    assert table["token_rms"] == pytest.approx(model.get_input_embeddings().weight.square().mean().sqrt().item())
    assert len(table["untrained_positions"]) >= grid[0] - 1
    others = [(other["grid"], other["learned"], other["parameters"]) for other in table["other_tables"]]
    assert others == [([30], False, 0)] * (kind == "whisper")


@pytest.mark.parametrize(
    "config",
    [hf.LlamaConfig, hf.T5Config, lambda: hf.BertConfig(position_embedding_type="relative_key"), hf.ResNetConfig],
)
def test_a_model_with_no_table_says_so_without_its_weights(cli, config):
    config().save_pretrained("model")
    assert "no absolute position table" in cli.refusal("inspect", "model")


def test_a_run_of_our_own_agrees_with_its_log_and_its_page_stands_alone(cli, trained):
    table = inspected(cli, trained, "--size", "8x24")
    assert (table["shape"], table["grid"], table["parameters"]) == ([17, 32], [4, 4], 17 * 32)
    assert table["resampled_grid"] == [2, 6] and len(table["resampled"]) == 7
    logged = [column(trained, f"table_{name}") for name in ("neighbour_similarity", "effective_rank", "scale")]
    found = [table[name] for name in ("neighbour_similarity", "effective_rank", "scale_against_tokens")]
    assert [values[-1] for values in logged] == pytest.approx(found, rel=1e-4)
    assert len(logged[0]) >= 8
    page = Path("report/report.html").read_text()
    assert page.count("<img") == page.count('src="data:') == page.count("<figcaption>") == 8
    assert "Table: structure" in (trained / "report.html").read_text()
    assert "already holds" in cli.refusal("inspect", trained, "--out", "report")


def test_a_sequence_is_resampled_to_a_length_and_its_name_stays_text(cli):
    MODELS["opt"][0]().save_pretrained("<b>opt")
    assert "one length" in cli.refusal("inspect", "<b>opt", "--size", "8x8")
    assert "limit is 8,192" in cli.refusal("inspect", "<b>opt", "--size", 65536)
    assert inspected(cli, "<b>opt", "--size", 48)["resampled_grid"] == [48]
    assert not re.search("<b>", Path("report/report.html").read_text())


def test_a_table_of_one_row_or_of_zeros_is_no_crash(cli):
    model = tiny_timm(img_size=4)
    model.pos_embed.data.zero_()
    torch.save(model.state_dict(), "bare.pth")
    flags = ("--model.name", "vit_tiny_patch16_224", "--model.args", "{embed_dim: 32, depth: 2, num_heads: 2}")
    assert inspected(cli, "bare.pth", *flags, "--size", 8)["neighbour_similarity"] is None


@pytest.mark.parametrize("kind", ["run", "timm", "transformers"])
def test_the_blocks_are_counted_but_not_read(cli, trained, kind, no_page):
    if kind == "timm":
        args = {"img_size": [16, 24], "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
        model = tiny_timm(img_size=(16, 24))
        model.pretrained_cfg["input_size"] = (3, 16, 24)
        save_timm(model, "model", model_args=args)
    elif kind == "transformers":
        config = hf.ViTConfig(**SMALL, intermediate_size=8, image_size=16, patch_size=4)
        hf.ViTForImageClassification(config).save_pretrained("model")
    source = trained if kind == "run" else "model"
    whole, on_meta = read_source(source).model, read_source(source, without_blocks=True).model
    assert all(parameter.is_meta for parameter in on_meta.backbone.blocks.parameters())
    assert torch.equal(on_meta.position.weight, whole.position.weight)
    assert inspected(cli, source)["model_parameters"] == sum(parameter.numel() for parameter in whole.parameters())


@pytest.mark.parametrize(
    ("position", "start", "parameters"),
    [("learned_2d", "normal", 160), ("learned_2d", "sincos", 160), ("sincos", "normal", 0), ("none", "normal", None)],
)
def test_only_what_is_learned_counts(cli, train, position, start, parameters, no_page):
    train("--model.position", position, "--model.table_init", start, "--trainer.max_steps", 1)
    if parameters is None:
        assert "no absolute position table" in cli.refusal("inspect", "run")
    else:
        table = inspected(cli, "run")
        assert (table["parameters"], len(table["untrained_positions"])) == (parameters, 16 * bool(parameters))
