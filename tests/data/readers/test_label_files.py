from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.builders import write_tree
from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import read_dataset
from vitpe.errors import UserError

IMAGES = ["1.jpg", "2.jpg", "my photo.JPG"]


def read(content, images=IMAGES):
    with TemporaryDirectory() as folder:
        path = Path(folder, "val.txt")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        write_tree(Path(folder, "val"), *images)
        splits = read_dataset(DataConfig(dataset=folder))
        return [splits.classes[label] for label in splits.val.labels]


@given(
    labels=st.lists(st.sampled_from(["2", "1", "17", "cat", "n01440764"]), min_size=3, max_size=3),
    separator=st.sampled_from([",", ";", "\t", " ", ", ", "   "]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \n"]),
    bom=st.sampled_from(["", "\ufeff"]),
    header=st.booleans(),
    folder=st.sampled_from(["", "val/", "C:\\data\\val\\"]),
    label_first=st.booleans(),
)
def test_however_it_is_saved_the_labels_are_the_same(labels, separator, newline, bom, header, folder, label_first):
    rows = [("file", "label")] * header + [(folder + name, label) for name, label in zip(IMAGES, labels, strict=True)]
    lines = [separator.join(row[::-1] if label_first else row) for row in rows]
    assert read(bom + newline.join(lines)) == labels


@pytest.mark.parametrize(
    "content",
    [
        '"1.jpg","7"\n"2.jpg","8"\n"my photo.JPG","9"\n',
        ",file,label\n0,1.jpg,7\n1,2.jpg,8\n2,my photo.JPG,9\n",
        "Labels of the photos\n\nfile;label;;\n1.jpg;7;;\n;;;\n2.jpg;8;;\nmy photo.JPG;9;;\n",
        "id,label\n1,7.0\n2,8.0\nmy photo,9.0\n",
        "1.jpg 7.000e+00\n2.jpg 8.000e+00\nmy photo.JPG 9.000e+00\n",
        "1.jpg 7\n2.jpg 8\nmy photo.JPG 9\nnot_downloaded.jpg 3\n",
    ],
)
def test_what_spreadsheets_and_pandas_write(content):
    assert read(content) == ["7", "8", "9"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1.jpg 7\n2.jpg 8\n", "no label for my photo"),
        ("1.jpg 7\n1.jpg 8\n", "line 2.*two labels"),
        ("1.jpg,\n2.jpg,8\n", "line 1.*no label"),
        ("1.jpg,7,8\n", "data.label_column"),
        ("1.jpg 7\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_what_is_ambiguous_is_named(content, message):
    with pytest.raises(UserError, match=message):
        read(content)
