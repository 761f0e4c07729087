"""`vitpe.predict`: each kind of input against stock timm and the command, and the inputs that it refuses."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import ExifTags, Image
from torchvision.io import decode_image

import vitpe
from tests.support.builders import noise, tiny_vit
from vitpe.errors import UserError
from vitpe.evaluation.predict import predict


@pytest.fixture
def model():
    return tiny_vit()


@pytest.fixture
def files():
    """Four images that are higher than they are wide, so that swapped axes would show."""
    Path("photos").mkdir()
    names = [f"photos/{number}.png" for number in range(4)]
    for name, pixels in zip(names, noise(4, side=30), strict=True):
        Image.fromarray(pixels[:, :20]).save(name)
    return names


@torch.no_grad()
def run_in_timm(stock, files):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))
    return stock(torch.stack([transform(Image.open(file)) for file in files]))


def test_every_kind_of_image_gives_timms_probabilities_in_the_order_of_the_input(model, files):
    first, second, third, fourth = files
    images = [Image.open(third), Path(second), decode_image(fourth), "photos", np.array(Image.open(first))]
    answers = predict(model, images)
    expected = run_in_timm(vitpe.to_timm(model), [third, second, fourth, *files, first]).softmax(1)
    torch.testing.assert_close(answers.probabilities, expected)
    assert answers.classes == ("a", "b", "c")
    assert answers.files == [None, second, None, *files, None]
    assert answers.top_classes == ["abc"[index] for index in expected.argmax(1)]
    assert "8 images" in repr(answers)


def test_one_image_a_batch_and_a_generator_are_taken(model, files):
    expected = predict(model, files).probabilities
    batch = torch.stack([decode_image(file) for file in files])
    for images in (batch, batch.permute(0, 2, 3, 1).numpy(), iter(files), Path("photos")):
        assert torch.equal(predict(model, images).probabilities, expected)
    for image in (files[0], Image.open(files[0]), batch[0]):
        torch.testing.assert_close(predict(model, image).probabilities, expected[:1])
    grey = Image.open(files[0]).convert("L")
    answers = predict(model, [grey, np.array(grey), torch.tensor(np.array(grey))])
    torch.testing.assert_close(answers.probabilities[1:], answers.probabilities[:2])


@pytest.mark.parametrize("orientation", ["upright", "stored"])
def test_a_pil_image_is_read_as_its_file_is_and_is_left_alone(model, files, orientation):
    photo = Image.open(files[0])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo.save("sideways.jpg", exif=exif)
    photo.convert("CMYK").save("print.jpg")
    photo.convert("1").save("bits.png")
    photo.convert("P").save("clear.gif", transparency=100)
    Image.merge("RGBA", [*photo.split(), photo.getchannel(0)]).save("alpha.png")
    Image.merge("LA", photo.split()[:2]).save("grey alpha.png")
    Image.fromarray(np.array(photo)[..., 0].astype(np.uint16) * 257).save("deep.png")

    names = [str(path) for path in Path().glob("*.*")]
    images = [Image.open(name) for name in names]
    before = [(image.mode, image.size, dict(image.getexif())) for image in images]
    options = {"preprocessing": {"orientation": orientation}}
    assert torch.equal(predict(model, images, **options).probabilities, predict(model, names, **options).probabilities)
    assert [(image.mode, image.size, dict(image.getexif())) for image in images] == before


@pytest.mark.parametrize("options", [{}, {"size": 8, "method": "crop"}, {"size": 24, "method": "rescale"}])
def test_it_gives_the_commands_numbers(cli, trained, stripes, options):
    flags = [word for key, value in options.items() for word in (f"--{key}", value)]
    cli("predict", trained, stripes / "val/down", "--out", "a.jsonl", "--embeddings", "a.npz", *flags)
    answers = predict(trained, stripes / "val/down", embeddings=True, **options)
    lines = Path("a.jsonl").read_text().splitlines()
    for line, probabilities in zip(lines, answers.probabilities.tolist(), strict=True):
        written = {top["prediction"]: top["probability"] for top in json.loads(line)["top"]}
        assert [written[name] for name in answers.classes] == [round(value, 6) for value in probabilities]
    assert np.array_equal(answers.embeddings, np.load("a.npz")["features"])


def test_with_calibration_it_is_the_model_that_evaluate_scored(trained, stripes):
    results = vitpe.evaluate(trained, sizes=8, methods="auto", calibration=stripes / "train")
    answers = predict(trained, stripes / "val", size=8, calibration=stripes / "train")
    labels = torch.tensor([answers.classes.index(Path(file).parent.name) for file in answers.files])
    loss = torch.nn.functional.nll_loss(answers.probabilities.log(), labels)
    assert loss.item() == pytest.approx(results.rows[0].loss, rel=1e-5)
    assert not torch.equal(answers.probabilities, predict(trained, stripes / "val", size=8).probabilities)


def test_an_unreadable_image_stops_it_or_keeps_its_row(model, files):
    Path("cut.png").write_bytes(Path(files[0]).read_bytes()[:200])
    images = ["cut.png", files[1], Image.open("cut.png"), files[2]]
    with pytest.raises(UserError, match=r"Cannot read cut\.png.*allow_unreadable=True"):
        predict(model, images)
    answers = predict(model, images, allow_unreadable=True)
    assert [error is not None for error in answers.errors] == [True, False, True, False]
    assert answers.probabilities[::2].isnan().all()
    assert answers.top_classes[::2] == [None, None]
    assert torch.equal(answers.probabilities[1::2], predict(model, files[1:3]).probabilities)


def test_the_model_and_the_generator_are_left_as_they_were(model, files):
    model.train()
    checksum = model.checksum()
    state = torch.get_rng_state()
    predict(model, files, size=8)
    assert model.training
    assert model.checksum() == checksum
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_with_no_head_gives_embeddings(files):
    model = tiny_vit(classes=())
    with pytest.raises(UserError, match="embeddings=True"):
        predict(model, files)
    answers = predict(model, files, embeddings=True)
    torch.testing.assert_close(answers.embeddings, run_in_timm(vitpe.to_timm(model), files))
    assert answers.probabilities.shape == (4, 0)


@pytest.mark.parametrize(("bias", "expected"), [(20, "ill"), (-20, "not ill")])
def test_one_logit_can_say_no(files, bias, expected):
    model = tiny_vit(classes=("ill",))
    model.backbone.head.bias.data.fill_(bias)
    assert predict(model, files[0]).top_classes == [expected]


def closed_image():
    image = Image.new("RGB", (8, 8))
    image.close()
    return image


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.rand(3, 16, 16), "Give uint8"),
        (np.zeros((16, 16, 3)), "Give uint8"),
        (torch.zeros(16, 16, 3, dtype=torch.uint8), "A tensor is read as"),
        (np.zeros((3, 16, 16), np.uint8), "A tensor is read as"),
        (np.zeros(16, np.uint8), "are no image"),
        ([(Image.new("RGB", (8, 8)), 0)], "not a tuple"),
        (closed_image(), "Cannot read image 0"),
        (None, "not a NoneType"),
        ([], "no images"),
        ("absent.png", "no file or folder"),
    ],
)
def test_what_is_no_image_is_refused(model, images, message):
    with pytest.raises(UserError, match=message):
        predict(model, images)
