"""Map-style datasets as data: their images, their labels, and what is refused."""

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset, random_split
from torchvision import transforms
from torchvision.datasets import ImageFolder

import vitpe
from tests.support.builders import create_tiny, noise, tiny_vit, write_tree
from vitpe.data.classes import UnknownClassOrder, match_classes_to_outputs, placeholder_names
from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import data_settings, read_dataset, read_images
from vitpe.errors import UserError
from vitpe.preprocessing import Decoding

PIXELS = noise(60)
LABELS = [index % 3 for index in range(60)]
UNSORTED = ["c", "a", "b"]


class Items(Dataset):
    """Serves `make(index)`, and counts the reads. Any keyword becomes an attribute."""

    def __init__(self, make=lambda index: (PIXELS[index], LABELS[index]), length=60, **attributes):
        self.make = make
        self.length = length
        self.indices_read = set()
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.indices_read.add(index)
        return self.make(index)


class Stream(IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        yield PIXELS[0], 0


def read(data, **keys):
    return read_dataset(DataConfig(**data_settings(data), **keys))


def names(splits, split="train"):
    return [splits.classes[label] for label in getattr(splits, split).labels]


def pixels_of(split):
    return np.stack([np.asarray(split.images.open(index)) for index in range(len(split))])


def hugging_face():
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=UNSORTED))
    return datasets.Dataset.from_dict({"image": list(map(Image.fromarray, PIXELS)), "label": LABELS}, features)


# Images


@pytest.mark.parametrize(
    "make",
    [
        lambda index: (Image.fromarray(PIXELS[index]), LABELS[index]),
        lambda index: (PIXELS[index], np.int64(LABELS[index])),
        lambda index: (PIXELS[index].transpose(2, 0, 1), np.array([LABELS[index]])),
        lambda index: (torch.tensor(PIXELS[index]).permute(2, 0, 1), torch.tensor(float(LABELS[index]))),
        lambda index: [torch.tensor(PIXELS[index]), torch.eye(3)[LABELS[index]]],
        lambda index: (PIXELS[index], LABELS[index], index),
        lambda index: {"img": PIXELS[index], "labels": LABELS[index], "id": index},
    ],
)
def test_every_form_of_item_gives_the_same_images_and_labels(make):
    splits = read(Items(make))
    assert np.array_equal(pixels_of(splits.train), PIXELS)
    assert splits.train.labels.tolist() == LABELS
    assert splits.indexed and splits.val is None


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "P"])
def test_an_item_is_decoded_and_hashed_as_its_file_is(mode, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / "photos/a/0.png"
    path.parent.mkdir(parents=True)
    Image.fromarray(np.dstack([PIXELS[0], PIXELS[1, ..., 0]])[:9]).convert(mode).save(path, exif=exif)
    image = Image.open(path)
    item = read(Items(lambda index: (image, 0), 1)).train
    file = read("photos").train
    assert item.pixel_hashes == file.pixel_hashes
    for decoding in (Decoding(), Decoding(1), Decoding(orientation="stored", transparency="ignored")):
        assert np.array_equal(item.images.open_array(0, decoding), file.images.open_array(0, decoding))
    assert image.size == (16, 9)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TensorDataset(torch.randn(4, 3, 8, 8), torch.arange(4)), "float32 images.*without ToTensor"),
        (Items(lambda index: (Image.new("I;16", (8, 8)), 0)), "more than 8 bits"),
        (Items(lambda index: ("cat.jpg", 0)), "type str in place of an image"),
        (Items(lambda index: {"image": PIXELS[0], "mask": PIXELS[1]}), "data.file_column"),
        (Items(lambda index: (PIXELS[index], index / 7)), "measurements"),
        (Items(classes=["a", "b"]), "has the label 2"),
        (Items(length=0), "is empty"),
        (DataLoader(Items()), r"loader\.dataset"),
        ({"train": DataLoader(Items())}, r"loader\.dataset"),
        (Stream(), "map-style Dataset"),
        ([(PIXELS[0], 0)], "cannot be a list"),
        ({"train": Items(), "limit_val": 5}, "only datasets, and this one has limit_val"),
        ({"first": Items(), "second": Items()}, "Call them train, and val or test"),
    ],
)
def test_what_cannot_be_data_is_refused_in_one_line(data, message):
    with pytest.raises(UserError, match=message) as caught:
        read(data)
    assert "\n" not in str(caught.value)


def test_a_random_transform_is_refused_and_the_generators_are_left_alone():
    rng = np.random.default_rng(0)
    seldom = transforms.RandomHorizontalFlip(0.004)
    never = transforms.RandomHorizontalFlip(0)
    with_own_generator = Items(lambda index: (PIXELS[index][:: rng.choice([1, -1])], 0))
    seldom_flipped = Items(lambda index: (seldom(Image.fromarray(PIXELS[index])), 0))
    state = torch.get_rng_state()
    assert len(read(Items(lambda index: never(Image.fromarray(PIXELS[index])))).train) == 60
    assert torch.equal(torch.get_rng_state(), state)
    for dataset in (with_own_generator, seldom_flipped, ConcatDataset([Items(), Subset(with_own_generator, [0])])):
        with pytest.raises(UserError, match=r"other pixels each time.*transform="):
            read(dataset)


def test_an_unreadable_item_is_left_out():
    def make(index):
        if index == 0:
            raise OSError("truncated")
        return PIXELS[index], LABELS[index]

    splits = read(Items(make))
    assert np.array_equal(pixels_of(splits.train), PIXELS[1:])
    assert splits.train.labels.tolist() == LABELS[1:]
    assert any("item 0" in note for note in splits.notes)


# Labels


def test_targets_spare_the_pass_through_subsets_and_concatenations():
    parts = [
        Items(lambda index: (PIXELS[index % 60], index % 3), 600, targets=torch.arange(600) % 3, classes=classes)
        for classes in (UNSORTED, ["d", "c", "a"])
    ]
    whole = ConcatDataset(parts)
    chosen, _ = random_split(whole, [0.9, 0.1])
    splits = read(chosen)
    assert all(len(part.indices_read) < 70 for part in parts)
    assert names(splits) == [parts[index // 600].classes[whole[index][1]] for index in chosen.indices]
    assert np.array_equal(pixels_of(splits.train), np.stack([chosen[index][0] for index in range(len(chosen))]))


def test_a_label_that_a_subclass_corrects_is_followed():
    class Corrected(Items):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, 2 if index == 3 else label

    dataset = Corrected(lambda index: (PIXELS[index % 60], index % 3), 600, targets=torch.arange(600) % 3)
    assert names(read(dataset)) == [str(dataset[index][1]) for index in range(600)]


def test_targets_that_the_items_contradict_are_not_believed():
    labels = [5 if index == 7 else LABELS[index] for index in range(60)]
    targets = [3 if index == 7 else LABELS[index] for index in range(60)]
    splits = read(Items(lambda index: (PIXELS[index], labels[index]), targets=targets, classes=list("abcd")))
    assert names(splits) == list(map(str, labels))


@pytest.mark.parametrize(
    ("target_transform", "expected"),
    [
        (torch.tensor, ["across", "down", "plain"]),
        (lambda label: torch.eye(3)[label], ["across", "down", "plain"]),
        (lambda label: [7, 2, 2][label], ["7", "2", "2"]),
        (lambda label: "xyz"[label], ["x", "y", "z"]),
    ],
)
def test_a_target_transform_is_honoured(stripes, target_transform, expected):
    assert names(read(ImageFolder(stripes / "val", target_transform=target_transform)))[::20] == expected


def test_a_split_without_names_takes_the_others():
    splits = read({"train": Items(), "test": Items(classes=["2", "10", "1"])})
    assert splits.classes == ("2", "10", "1")
    assert splits.train.labels.tolist() == splits.val.labels.tolist() == LABELS


def test_several_labels_and_groups_come_from_the_items():
    def make(index):
        return {"image": PIXELS[index], "labels": torch.tensor([index % 2, 1, index % 3 == 0]), "patient": index // 6}

    dataset = Items(make, classes=UNSORTED)
    assert read(dataset).train.labels.tolist() == [make(index)["labels"].tolist() for index in range(60)]
    splits = vitpe.ImageDataModule(dataset, holdout=0.2).splits
    assert len(splits.val) and not set(splits.train.groups) & set(splits.val.groups)


def test_labels_that_are_no_classes_do_not_stop_a_job_that_needs_none():
    for make in (lambda index: (PIXELS[index], index / 7), lambda index: (PIXELS[index], PIXELS[index, ..., 0])):
        dataset = Items(make)
        assert not read_images(DataConfig(**data_settings(dataset))).train.has_labels
    with pytest.raises(UserError, match=r"no labels. Pass a dataset of \(image, label\)"):
        vitpe.ImageDataModule(dataset).setup()


def test_a_datasets_order_is_never_silently_mismatched_with_a_heads():
    def outputs(dataset, head_names):
        return match_classes_to_outputs(read(dataset), tiny_vit(classes=head_names).spec)[0]

    assert outputs(Items(classes=UNSORTED), ("a", "b", "c")) == [2, 0, 1]
    assert outputs(Items(classes=["a", "b", "c"], class_to_idx={"c": 0, "a": 1, "b": 2}), ("a", "b", "c")) == [2, 0, 1]
    assert outputs(Items(), ("b", "c", "a")) == [0, 1, 2]
    with pytest.raises(UnknownClassOrder):
        outputs(Items(classes=UNSORTED), placeholder_names(3))
    with pytest.raises(UserError, match="could be the indices"):
        outputs(Items(), ("0", "2", "1"))


def test_a_new_head_takes_the_datasets_order():
    dataset = ImageFolder(write_tree("photos", *(f"{label}/{name}.png" for label in range(11) for name in "ab")))
    model = create_tiny(num_classes=11)
    vitpe.ImageDataModule(dataset).follow(model)
    assert list(model.classes) == dataset.classes != list(map(str, range(11)))


# Hugging Face


@pytest.mark.parametrize(
    "change",
    [
        lambda dataset: dataset.shuffle(0).select(range(5, 40)),
        lambda dataset: Subset(dataset.shuffle(0), [9, 3, 4]),
        lambda dataset: ConcatDataset([dataset.shuffle(0), dataset.select([3, 1])]),
        lambda dataset: dataset.shuffle(0).with_transform(
            lambda rows: rows | {"image": [image.rotate(90) for image in rows["image"]]}
        ),
    ],
)
def test_a_hugging_face_dataset_is_read_as_it_serves_its_rows(change):
    dataset = change(hugging_face())
    rows = [dataset[index] for index in range(len(dataset))]
    splits = read(dataset)
    assert list(splits.classes) == UNSORTED
    assert splits.train.labels.tolist() == [row["label"] for row in rows]
    assert np.array_equal(pixels_of(splits.train), np.stack([row["image"] for row in rows]))


def test_a_dataset_dict_is_a_mapping_of_splits():
    stated = hugging_face().train_test_split(0.25, seed=0)
    splits = read(stated)
    assert splits.val.name == "test"
    assert splits.val.labels.tolist() == list(stated["test"]["label"])
    assert not set(splits.train.content_hashes) & set(splits.val.content_hashes)
    with pytest.raises(UserError, match="map-style"):
        read(stated["test"].to_iterable_dataset())
