import json
import re
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
import transformers

import vitpe
from tests.support.answers import assert_same_answers, pipeline_answers, predicted, run_card
from tests.support.builders import (
    NAME,
    assert_same_outputs,
    assert_same_pixels,
    read_results,
    save_timm,
    tiny_timm,
    tiny_vit,
)
from vitpe.errors import UserError
from vitpe.preprocessing import Preprocessing


def in_onnxruntime(path, images):
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: images.numpy()})[0])


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in Path(folder).iterdir())


def test_onnx_takes_any_batch_and_describes_itself(cli, trained):
    assert (
        "onnxruntime's outputs differ"
        in cli("export", trained, "--format", "onnx", "--size", "16x24", "--out", "a").out
    )
    session, model = onnxruntime.InferenceSession("a/model.onnx"), vitpe.load(trained)
    assert [(each.name, each.shape) for each in (*session.get_inputs(), *session.get_outputs())] == [
        ("images", ["batch", 3, 16, 24]),
        ("logits", ["batch", 3]),
    ]
    for images in (torch.randn(count, 3, 16, 24) for count in (1, 5)):
        assert_same_outputs(in_onnxruntime("a/model.onnx", images), model(images))
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert about["classes"] == ["across", "down", "plain"] and about["size"] == [16, 24]
    assert Preprocessing(**about["preprocessing"]) == model.preprocessing
    assert "Resize" not in {node.op_type for node in onnx.load("a/model.onnx").graph.node}
    assert not re.search(rb"\.py\b|site-packages", all_bytes("a"))


@pytest.mark.parametrize(
    "keys",
    [
        {"position": "none", "scheme": {"relative": "rope", "rope": "mixed"}},
        {"position": "learned_2d", "scheme": {"relative": "alibi"}},
        {"position": "none", "scheme": {"relative": "bias"}},
        {"name": "eva02_tiny_patch14_224", "classes": ()},
    ],
    ids=["rope", "alibi", "bias", "eva"],
)
def test_onnx_holds_what_acts_in_attention(keys):
    model, images = tiny_vit(**keys, depth=1), torch.randn(4, 3, 24, 12)
    vitpe.export(model, "a", "onnx", size=(24, 12))
    assert_same_outputs(in_onnxruntime("a/model.onnx", images), model(images))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(("size", "dynamo"), [(24, True), (None, True), (None, False)])
def test_torchs_own_exporter_takes_a_loaded_model(trained, size, dynamo):
    model, images = vitpe.load(trained, size=size), torch.randn(2, 3, 24, 24)
    assert model.position.grid == ((6, 6) if size else (4, 4))
    torch.onnx.export(model, (images,), "a.onnx", dynamo=dynamo, verbose=False)
    assert_same_outputs(in_onnxruntime("a.onnx", images), vitpe.load(trained)(images))


@pytest.mark.parametrize(
    ("keys", "size", "kind"),
    [
        ({"position": "learned_2d"}, (16, 24), "ViTForImageClassification"),
        ({"name": "deit3_small_patch16_224", "init_values": 0.5}, (24, 24), "ViTForImageClassification"),
        ({"position": "none", "qkv_bias": False, "act_layer": "quick_gelu"}, (8, 8), "ViTForImageClassification"),
        ({"name": "deit_tiny_distilled_patch16_224"}, (24, 16), "DeiTForImageClassificationWithTeacher"),
        ({"global_pool": "avg"}, (24, 24), "BeitForImageClassification"),
        ({"name": "vit_small_patch14_reg4_dinov2"}, (24, 24), "Dinov2WithRegistersForImageClassification"),
        ({"reg_tokens": 2}, (16, 16), "Dinov2WithRegistersForImageClassification"),
    ],
)
def test_transformers_gives_the_same_logits(keys, size, kind):
    model, images = tiny_vit(**keys), torch.randn(2, 3, *size)
    vitpe.export(model, "a", "transformers", size=size)
    theirs, found = transformers.AutoModelForImageClassification.from_pretrained("a", output_loading_info=True)
    assert type(theirs).__name__ == kind and not any(found.values())
    assert_same_outputs(theirs.eval()(images).logits, model(images))


def test_transformers_refuses_a_rectangle_where_its_class_holds_only_squares():
    with pytest.raises(UserError, match="square"):
        vitpe.export(tiny_vit(global_pool="avg"), "a", "transformers", size=(16, 24))


@pytest.mark.parametrize("keys", [{}, {"global_pool": "avg"}, {"reg_tokens": 1}])
def test_transformers_gives_the_tokens_of_a_model_with_no_head(keys):
    model, images = tiny_vit(classes=(), **keys), torch.randn(2, 3, 16, 16)
    vitpe.export(model, "a", "transformers")
    tokens = transformers.AutoModel.from_pretrained("a").eval()(images).last_hidden_state
    assert_same_outputs(tokens, model.forward_features(images))


@pytest.mark.parametrize("how", [{"crop_pct": 0.8}, {"crop_mode": "squash", "interpolation": "bilinear"}])
def test_transformers_prepares_the_same_pixels(how):
    vitpe.export(tiny_vit(), "a", "transformers", preprocessing=how)
    assert vitpe.load("a").preprocessing == Preprocessing(**how)
    assert_same_pixels("a", transformers.AutoImageProcessor.from_pretrained("a"))


def test_the_line_printed_for_a_model_with_no_head_opens_it_with_none(cli):
    source = save_timm(tiny_timm(num_classes=0), "source")
    line = cli("export", source, "--format", "transformers", "--out", "a").out.splitlines()[-1]
    assert type(eval(line.strip(), {"transformers": transformers})).__name__ == "ViTModel"


def test_a_pipeline_answers_as_predict_does(cli, trained, stripes):
    files = [str(stripes / "val/down/0.png")]
    cli("export", trained, "--format", "transformers", "--out", "a")
    assert_same_answers(pipeline_answers(files, model="a"), predicted(cli, trained, files), 1e-4)


@pytest.mark.parametrize(
    ("keys", "part"),
    [
        ({"scheme": {"relative": "alibi"}}, "'alibi' in attention"),
        ({"name": "eva02_tiny_patch14_224"}, "rotary positions"),
        ({"name": "vit_base_patch16_siglip_224"}, "a pool that"),
        ({"name": "vit_base_patch16_clip_224"}, "a norm before its blocks"),
        ({"qk_norm": True}, "within their attention"),
    ],
)
def test_what_transformers_cannot_hold_is_refused_by_name(keys, part):
    with pytest.raises(ValueError, match=f"This {keys.get('name', NAME)} has .*{part}.*--format onnx"):
        vitpe.export(tiny_vit(**keys), "a", "transformers")
    assert not Path("a").exists()


def test_a_missing_extra_and_a_wrong_format_are_named(cli, trained, monkeypatch):
    assert "Did you mean onnx?" in cli.refusal("export", trained, "--format", "onx", "--out", "a")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "vitpe[onnx]" in cli.refusal("export", trained, "--format", "onnx", "--out", "a")


def test_a_card_gives_the_source_classes_score_and_lines_that_work(cli, trained, stripes):
    cli("export", trained, "--out", "a")
    card, score = Path("a/README.md").read_text(), read_results(trained)["native"]["top1"]
    assert f"## Score\n\n{score:.1f}% top-1 accuracy" in card and "60 images of 'val' in stripes" in card
    assert "Source: trained, trained on stripes" in card and "16x16" in card and '1 "down"' in card
    assert run_card("a", stripes / "val/down/0.png")["outputs"].argmax() == 1
    cli("export", "a", "--out", "again")
    assert f"{score:.1f}% top-1" in Path("again/README.md").read_text()


def test_a_card_claims_no_score_that_its_weights_did_not_earn(cli, trained, stripes):
    changed = vitpe.load(trained)
    changed.backbone.head.bias.data += 1
    vitpe.export(changed, "changed")
    cli("export", trained, "--size", 8, "--out", "moved")
    cli("export", trained, "--data.crop_pct", 0.5, "--out", "cropped")
    for folder in ("changed", "moved", "cropped"):
        assert "has not been scored" in Path(folder, "README.md").read_text()
    cli("export", trained, "--size", 8, "--score_on", stripes, "--out", "scored")
    score = vitpe.evaluate(trained, sizes=[8], methods=["timm"]).rows[0].top1
    assert f"## Score\n\n{score:.1f}% top-1" in Path("scored/README.md").read_text()


def test_an_export_names_no_path_yet_finds_its_data_here(cli, trained, stripes, tmp_path, monkeypatch):
    cli("finetune", trained, "--trainer.max_steps", 1, "--sweep.sizes", "[16]", "--out", tmp_path / "tuned")
    cli("export", tmp_path / "tuned", "--out", "a")
    assert "a fine-tune of trained" in Path("a/README.md").read_text()
    for private in (tmp_path, stripes, trained):
        assert str(private.parent).encode() not in all_bytes("a")
    assert vitpe.evaluate("a", sizes=[16], methods=["timm"]).dataset == "stripes"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert "'stripes', on another machine" in cli.refusal("eval", "a")
    assert vitpe.evaluate("a", stripes, sizes=[16], methods=["timm"]).images == 60


def test_a_card_keeps_names_as_text_and_replaces_no_readme():
    vitpe.export(tiny_vit(classes=("```", "<b>\n# x", "c")), "*a_")
    card = Path("*a_/README.md").read_text()
    assert "\n# \\*a\\_\n" in card and re.findall("^```.*", card, re.MULTILINE) == ["```python", "```", "```", "```"]
    Path("b").mkdir()
    Path("b/README.md").write_text("mine")
    vitpe.export(tiny_vit(), "b")
    assert Path("b/README.md").read_text() == "mine" and Path("b/config.json").exists()
