import json
import re
from base64 import b64decode
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from tests.support.builders import column, save_timm, tiny_timm
from vitpe.analysis.inspect import inspect
from vitpe.checkpoints.load import read_source

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SMALL | {"max_position_embeddings": 24}
WHISPER = {
    "vocab_size": 50,
    "d_model": 16,
    "max_source_positions": 30,
    "max_target_positions": 24,
    "pad_token_id": 0,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 2,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 2,
}
# For each model type: a function that builds one, its table's grid, and its number of prefix rows.
MODELS = {
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT)), [24], 0),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT, intermediate_size=8)), [24], 0),
    "distilbert": (lambda: hf.DistilBertForMaskedLM(hf.DistilBertConfig(**TEXT, hidden_dim=8)), [24], 0),
    "roberta": (lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**TEXT, intermediate_size=8)), [22], 2),
    "opt": (lambda: hf.OPTForCausalLM(hf.OPTConfig(**TEXT, ffn_dim=8)), [24], 2),
    "whisper": (lambda: hf.WhisperForConditionalGeneration(hf.WhisperConfig(**WHISPER)), [24], 0),
}


def read_table_json():
    return json.loads(Path("report/table.json").read_text())


def run_inspect(source, **options):
    inspect(str(source), out="report", **options)
    return read_table_json()


def assert_page_has_drawn_plots(count):
    page = Path("report/report.html").read_text()
    images = re.findall(r'<img src="data:image/svg\+xml;base64,([^"]+)"', page)
    assert len(images) == page.count("<img") == page.count("<figcaption>") == count
    assert all(b"<path" in b64decode(image) for image in images)


@pytest.fixture
def no_page(monkeypatch):
    """Drawing takes most of the time, and other tests cover it."""
    monkeypatch.setattr("vitpe.analysis.inspect.write_page", lambda *args, **kwargs: None)


@pytest.mark.parametrize("kind", MODELS)
def test_text_and_speech_tables_are_counted_as_transformers_counts(kind, no_page):
    build, grid, offset = MODELS[kind]
    model = build()
    # As older releases saved it: with buffers, and with the tied output layer a second time.
    model.config.save_pretrained("model")
    stored = {key: value.clone() for key, value in model.state_dict().items()}
    stored |= {"transformer.h.0.attn.bias": torch.ones(1, 1, 24, 24), "embeddings.position_ids": torch.arange(24)}
    save_file(stored, "model/model.safetensors")
    table = run_inspect("model")
    assert (table["format"], table["grid"], table["prefix_rows"]) == (1, grid, offset)
    assert table["shape"] == list(model.state_dict()[table["name"]].shape) == [grid[0] + offset, 16]
    assert table["parameter_fraction"] == (grid[0] + offset) * 16 / model.num_parameters()
    assert table["token_rms"] == pytest.approx(model.get_input_embeddings().weight.square().mean().sqrt().item())
    assert len(table["untrained_positions"]) >= grid[0] - 1
    other_tables = [(other["grid"], other["learned"], other["parameters"]) for other in table["other_tables"]]
    assert other_tables == ([([30], False, 0)] if kind == "whisper" else [])


@pytest.mark.parametrize(
    "config",
    [hf.LlamaConfig, hf.T5Config, lambda: hf.BertConfig(position_embedding_type="relative_key"), hf.ResNetConfig],
)
def test_a_model_with_no_table_says_so_without_its_weights(cli, config):
    config().save_pretrained("model")
    assert "no absolute position embedding" in cli.refusal("inspect", "model")


@pytest.mark.plots
def test_a_runs_table_agrees_with_its_log_and_gets_a_self_contained_page(cli, trained):
    printed = cli("inspect", trained, "--size", "8x24", "--out", "report").out
    assert re.search(r"Shape +17 x 32: 4x4 patches, and 1 prefix row\b", printed)
    assert re.search(r"nearest +[\d.]+% +-?[\d.]+ +-?[\d.]+", printed)
    table = read_table_json()
    assert (table["shape"], table["grid"], table["parameters"]) == ([17, 32], [4, 4], 17 * 32)
    assert table["resampled_grid"] == [2, 6]
    assert len(table["resampled"]) == 7
    logged = [column(trained, f"table_{name}") for name in ("neighbour_similarity", "effective_rank", "scale")]
    measured = [table[name] for name in ("neighbour_similarity", "effective_rank", "scale_against_tokens")]
    assert [values[-1] for values in logged] == pytest.approx(measured, rel=1e-4)
    assert len(logged[0]) >= 8
    assert_page_has_drawn_plots(8)
    assert "Table: structure" in (trained / "report.html").read_text()
    assert "already holds" in cli.refusal("inspect", trained, "--out", "report")


@pytest.mark.plots
def test_a_sequence_is_resampled_to_a_length_and_its_name_is_escaped(cli):
    build, _, _ = MODELS["opt"]
    build().save_pretrained("<b>opt")
    assert "one length" in cli.refusal("inspect", "<b>opt", "--size", "8x8")
    assert "limit is 8,192" in cli.refusal("inspect", "<b>opt", "--size", 65536)
    cli("inspect", "<b>opt", "--size", 48, "--out", "report")
    assert read_table_json()["resampled_grid"] == [48]
    page = Path("report/report.html").read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;opt" in page
    assert_page_has_drawn_plots(8)


def test_a_table_of_one_row_or_of_zeros_is_no_crash(cli):
    model = tiny_timm(img_size=4)
    model.pos_embed.data.zero_()
    torch.save(model.state_dict(), "bare.pth")
    flags = ("--model.name", "vit_tiny_patch16_224", "--model.args", "{embed_dim: 32, depth: 2, num_heads: 2}")
    cli("inspect", "bare.pth", *flags, "--size", 8, "--out", "report")
    assert read_table_json()["neighbour_similarity"] is None


@pytest.mark.parametrize("kind", ["run", "timm", "transformers"])
def test_the_blocks_are_counted_but_not_read(trained, kind, no_page):
    if kind == "timm":
        args = {"img_size": [16, 24], "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
        model = tiny_timm(img_size=(16, 24))
        model.pretrained_cfg["input_size"] = (3, 16, 24)
        save_timm(model, "model", model_args=args)
    elif kind == "transformers":
        config = hf.ViTConfig(**SMALL, intermediate_size=8, image_size=16, patch_size=4)
        hf.ViTForImageClassification(config).save_pretrained("model")
    source = trained if kind == "run" else "model"
    whole = read_source(source).model
    on_meta = read_source(source, without_blocks=True).model
    assert all(parameter.is_meta for parameter in on_meta.backbone.blocks.parameters())
    assert torch.equal(on_meta.position.weight, whole.position.weight)
    assert run_inspect(source)["model_parameters"] == sum(parameter.numel() for parameter in whole.parameters())


@pytest.mark.parametrize(
    ("position", "init", "num_parameters", "num_untrained"),
    [("learned_2d", "normal", 160, 16), ("learned_2d", "sincos", 160, 16), ("sincos", "normal", 0, 0)],
)
def test_only_a_learned_table_has_parameters_and_untrained_rows(
    train, position, init, num_parameters, num_untrained, no_page
):
    train("--model.position", position, "--model.table_init", init, "--trainer.max_steps", 1)
    table = run_inspect("run")
    assert table["parameters"] == num_parameters
    assert len(table["untrained_positions"]) == num_untrained


def test_a_run_with_no_table_is_refused(cli, train):
    train("--model.position", "none", "--trainer.max_steps", 1)
    assert "no absolute position embedding" in cli.refusal("inspect", "run")
