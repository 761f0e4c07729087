"""A head's classes are known from its file or its library, or asked for."""

import json
import random
from argparse import Namespace
from pathlib import Path

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.datasets import ImageFolder

import vitpe
from tests.support.builders import NAME, TINY, create_tiny, own_trainer, read_csv, tiny_timm, write_image
from tests.support.predictions import predict_with_cli
from vitpe.checkpoints.class_names import parse_class_names
from vitpe.errors import UserError

BARE = {"name": NAME, "args": TINY}
FLAGS = ["--model.name", NAME, "--model.args", json.dumps(TINY)]
NUMBERS = [str(number) for number in range(12)]
TYPES = [f"type{number}" for number in range(1, 13)]
MIXED_CASE = ["COVID", "Normal", "bacterial"]
IMAGES_PER_CLASS = 3


def write_color_folders(classes):
    rng = random.Random(0)
    for name in classes:
        color = [rng.randrange(250) for _ in range(3)]
        for number in range(IMAGES_PER_CLASS):
            write_image(f"data/val/{name}/{number}.png", tuple(value + number for value in color))
    return "data/val"


def fit_head(dataset, num_outputs=None):
    """Return a timm model that is right on every image of a dataset, by that dataset's numbering."""
    model = tiny_timm(num_classes=num_outputs or len(dataset) // IMAGES_PER_CLASS)
    dataset.transform = timm.data.create_transform(**timm.data.resolve_data_config({"img_size": 16}, model=model))
    images, labels = zip(*(dataset[index] for index in range(len(dataset))), strict=True)
    targets = 20.0 * torch.nn.functional.one_hot(torch.tensor(labels))[:, -model.num_classes :] - 10
    with torch.no_grad():
        features = model.forward_head(model.forward_features(torch.stack(images)), pre_logits=True)
        model.head.weight.copy_((torch.linalg.pinv(features, rtol=1e-4) @ targets).T)
        model.head.bias.zero_()
    return model


def top1(source, **architecture):
    return vitpe.evaluate(source, "data/val", sizes=[16], methods=["timm"], architecture=architecture).native.top1


def save_timm_checkpoint(model, **script_args):
    args = Namespace(model=NAME, model_kwargs=TINY | {"img_size": 16}, **script_args)
    torch.save({"arch": NAME, "args": args, "state_dict": model.state_dict()}, "a.pth")


@pytest.mark.parametrize("classes", [NUMBERS, TYPES, MIXED_CASE])
def test_the_order_is_asked_for_where_timm_and_torchvision_sort_differently(cli, classes):
    dataset = ImageFolder(write_color_folders(classes))
    torch.save(fit_head(dataset).state_dict(), "a.pth")
    message = cli.refusal("eval", "a.pth", "--data.dataset", "data/val", *FLAGS)
    for phrase in ("--model.classes", "as timm sorts", "as torchvision sorts"):
        assert phrase in message
    Path("names.txt").write_text("\n".join(dataset.classes))
    assert top1("a.pth", **BARE, classes="names.txt") == 100
    predictions = predict_with_cli(
        cli, "a.pth", [f"data/val/{classes[2]}/0.png"], *FLAGS, "--model.classes", f"[{','.join(dataset.classes)}]"
    )
    assert next(iter(predictions[0])) == classes[2]


@pytest.mark.parametrize("classes", [NUMBERS[:10], ["ant", "bee", "cat"]])
def test_nothing_is_asked_where_they_sort_alike(classes):
    torch.save(fit_head(ImageFolder(write_color_folders(classes))).state_dict(), "a.pth")
    assert top1("a.pth", **BARE) == 100


@pytest.mark.parametrize("classes", [NUMBERS, TYPES, MIXED_CASE])
def test_timms_script_sorts_naturally_and_its_export_remembers_that(classes):
    save_timm_checkpoint(fit_head(timm.data.ImageDataset(write_color_folders(classes))))
    vitpe.export("a.pth", "exported")
    assert top1("a.pth") == top1("exported") == 100


def test_timms_other_ways_to_number_classes():
    model = fit_head(ImageFolder(write_color_folders(MIXED_CASE)))
    save_timm_checkpoint(model, dataset="torch/image_folder")
    assert top1("a.pth") == 100
    for arguments in ({"class_map": "map.txt"}, {"dataset": "hfds/owner/name"}):
        save_timm_checkpoint(model, **arguments)
        with pytest.raises(UserError, match=r"--model\.classes"):
            top1("a.pth")


@pytest.mark.parametrize(
    "extra_entries",
    [
        lambda dataset: {"class_to_idx": dataset.class_to_idx, "classes": NUMBERS},
        lambda dataset: {"meta": {"idx_to_class": dict(reversed(list(enumerate(dataset.classes))))}},
        lambda dataset: {"hyper_parameters": {"class_names": dataset.classes, "classes": 12}},
        lambda dataset: {"args": Namespace(label2id=dataset.class_to_idx)},
    ],
)
def test_stored_classes_are_followed(extra_entries):
    dataset = ImageFolder(write_color_folders(NUMBERS))
    torch.save({"state_dict": fit_head(dataset).state_dict()} | extra_entries(dataset), "a.pth")
    assert top1("a.pth", **BARE) == 100


def test_stored_classes_that_disagree_are_settled_by_model_classes():
    state = tiny_timm(num_classes=2).state_dict()
    torch.save({"state_dict": state, "classes": ["a", "b"], "class_names": ["b", "a"]}, "a.pth")
    with pytest.raises(UserError, match="several ways: a, b; b, a"):
        vitpe.load("a.pth", **BARE)
    assert vitpe.load("a.pth", **BARE, classes=["b", "a"]).classes == ("b", "a")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffsea lion\r\n\r\n  Cat \r\n007\r\n"),
        ("a.txt", "sea lion, Cat, 007"),
        ("a.csv", "My classes\nindex;name\n2;007\n0;sea lion\n;\n1;Cat\n"),
        ("a.csv", '"sea lion",\n"Cat",\n"007",\n'),
        ("a.tsv", "sea lion\t0\nCat\t1\n007\t2\n"),
        ("a.txt", "Cat 1\nsea lion 0\n007 2\n"),
        ("a.txt", "0 sea lion\n1 Cat\n2 007\n"),
        ("a.yaml", "0: sea lion\n1: Cat\n2: 007\n"),
        ("a.json", '{"007": 2, "Cat": 1, "sea lion": 0}'),
        ("a.JSON", '["sea lion", "Cat", "007"]'),
    ],
)
def test_a_file_of_names_as_people_save_it(name, text):
    torch.save(tiny_timm(num_classes=3).state_dict(), "a.pth")
    Path(name).write_bytes(text.encode())
    assert vitpe.load("a.pth", **BARE, classes=Path(name)).classes == ("sea lion", "Cat", "007")


@given(
    st.lists(st.from_regex(r"[A-Za-z][A-Za-z0-9 _]{0,5}[a-z]", fullmatch=True), min_size=2, unique=True), st.randoms()
)
def test_names_keep_their_order_or_follow_their_indices(names, rng):
    rows = list(enumerate(names))
    rng.shuffle(rows)
    separator = rng.choice(",;\t")
    assert parse_class_names("\n".join(names)) == tuple(names)
    assert parse_class_names("\n".join(f"{index}{separator}{name}" for index, name in rows)) == tuple(names)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"name\na\nb\nc", "4 names.*3 outputs.*title"),
        (b"a\nb\na", "'a' twice"),
        (b"1,a\n2,b\n3,c", "from 0"),
        ("a\nb\nc".encode("utf-16"), "UTF-8"),
        (None, "no file"),
    ],
)
def test_names_that_do_not_fit_are_refused(content, message):
    torch.save(tiny_timm(num_classes=3).state_dict(), "a.pth")
    if content:
        Path("names.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        vitpe.load("a.pth", **BARE, classes="names.txt")


def test_names_on_the_command_line_stay_text(cli):
    torch.save(tiny_timm(num_classes=3).state_dict(), "a.pth")
    write_image("a.png")
    assert set(predict_with_cli(cli, "a.pth", ["a.png"], *FLAGS, "--model.classes=[no, 010, 1e3]")[0]) == {
        "no",
        "010",
        "1e3",
    }


def test_one_logit_is_the_second_of_two_classes(cli):
    model = fit_head(ImageFolder(write_color_folders(["cat", "dog"])), num_outputs=1)
    torch.save(model.state_dict(), "a.pth")
    assert top1("a.pth", **BARE) == top1("a.pth", **BARE, classes=["dog"]) == 100
    assert top1("a.pth", **BARE, classes=["dog", "cat"]) == 0
    files = ["data/val/cat/0.png", "data/val/dog/0.png"]
    cat, dog = predict_with_cli(cli, "a.pth", files, *FLAGS, "--model.classes", "[cat, dog]")
    assert cat["dog"] < 0.01
    assert dog["dog"] > 0.99

    loaded = vitpe.load("a.pth", **BARE, classes=["dog"])
    (scores,) = own_trainer().validate(vitpe.Classifier(loaded), vitpe.ImageDataModule("data"), verbose=False)
    assert scores["val_top1"] == 100
    Path("unlabelled").mkdir()
    for file in files:
        Path("unlabelled", f"{Path(file).parent.name}.png").write_bytes(Path(file).read_bytes())
    vitpe.evaluate(loaded, "unlabelled", sizes=[16], methods=["timm"], out="scores")
    assert [row["prediction"] for row in read_csv("scores/predictions.csv")] == ["not dog", "dog"]


@pytest.mark.parametrize("head", [{"num_classes": 1}, {"num_classes": 3, "multi_label": True}])
def test_adapt_keeps_a_sigmoid_head(stripes, head):
    torch.save(tiny_timm(num_classes=head["num_classes"]).state_dict(), "a.pth")
    model = vitpe.load("a.pth", **BARE, multi_label=head.get("multi_label"))
    adapted = vitpe.adapt(model, stripes, size=12, steps=3, out="a")
    assert adapted.spec.uses_sigmoid
    assert vitpe.load("a").spec.uses_sigmoid


def test_a_head_that_vitpe_trained_on_numbered_folders_knows_them():
    write_color_folders(NUMBERS)
    model = create_tiny(num_classes=12)
    own_trainer(limit_val_batches=0).fit(vitpe.Classifier(model), vitpe.ImageDataModule("data/val", holdout=0.3))
    assert model.classes == tuple(NUMBERS)


def test_a_fine_tune_keeps_a_named_head_and_no_path(cli, stripes, tmp_path):
    torch.save(tiny_timm(num_classes=3).state_dict(), "a.pth")
    Path("names.txt").write_text("plain\nacross\ndown")
    short_run = ["--trainer.max_steps", 1, "--sweep.sizes", "[16]", "--out", "run"]
    cli("finetune", "a.pth", *FLAGS, "--model.classes", tmp_path / "names.txt", "--data.dataset", stripes, *short_run)
    assert vitpe.load("run").classes == ("plain", "across", "down")
    assert str(tmp_path).encode() not in Path("run/last.ckpt").read_bytes()
