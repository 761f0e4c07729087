"""The content hash and the pixel hash, and looking them up in a record."""

import hashlib
import io
from collections import Counter
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.builders import noise
from vitpe.data.cache import preload_split
from vitpe.data.hashing import hash_content, hash_pixels
from vitpe.data.split import Split
from vitpe.utils.image_record import locate_hashes


def truncated_sha256(content):
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def test_the_hashes_are_those_that_checkpoints_store():
    jpeg = b"\xff\xd8\xff" + np.random.default_rng(0).bytes(44_573)
    blocks = jpeg[:8_192] + jpeg[18_192:26_384] + jpeg[-8_192:]
    assert hash_content(io.BytesIO(jpeg), len(jpeg)) == truncated_sha256(b"44576/" + blocks)
    assert hash_content(io.BytesIO(b"abc, and the next file"), 3) == truncated_sha256(b"3/abc")
    assert hash_pixels(np.array([[[1], [2]]], ">u2")) == truncated_sha256(b"(1, 2, 1)/\x01\x00\x02\x00")


def test_the_content_hash_of_an_uncompressed_image_covers_every_pixel():
    content_hashes = set()
    for row in range(0, 200, 10):
        image = Image.new("RGB", (200, 200))
        image.putpixel((0, row), (1, 1, 1))
        file = io.BytesIO()
        image.save(file, "BMP")
        content = file.getvalue()
        content_hashes.add(hash_content(io.BytesIO(content), len(content)))
    assert len(content_hashes) == 20


def test_preloading_gives_the_same_pixel_hashes_as_a_separate_pass():
    pixels = noise(1, 40)[0]
    Path("set").mkdir()
    for name, mode in (("a.png", "RGB"), ("b.png", "L"), ("c.png", "P"), ("d.jpg", "RGB"), ("e.tif", "L")):
        Image.fromarray(pixels).convert(mode).save(f"set/{name}")
    Image.fromarray(np.dstack([pixels, pixels[..., 0]])).save("set/f.png")
    Path("set/g.png").write_text("not an image")
    paths = sorted(path.name for path in Path("set").iterdir())

    expected = Split.from_files("set", "set", paths).pixel_hashes
    preloaded = Split.from_files("set", "set", paths)
    preload_split(preloaded, max_bytes=1e6, short_side=20)
    assert np.array_equal(vars(preloaded)["pixel_hashes"], expected)
    # Only the two grey files hold the same picture.
    assert expected[1] == expected[4]
    assert len(set(expected)) == 6


@given(st.lists(st.integers(1, 5), max_size=12), st.lists(st.integers(1, 5), max_size=12))
def test_each_copy_of_a_hash_is_located_at_a_different_index(wanted, present):
    indices = locate_hashes(np.array(wanted, np.uint64), np.array(present, np.uint64)).tolist()
    located = [present[index] for index in indices]
    assert len(set(indices)) == len(indices)
    assert Counter(located) == Counter(wanted) & Counter(present)
    # Each `in` consumes the iterator up to its match, so this checks the order.
    remaining = iter(wanted)
    assert all(value in remaining for value in located)
