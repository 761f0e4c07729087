import shutil

import numpy as np

from tests.support.builders import write_tree
from vitpe.data.split import Split


def test_a_part_of_a_split_inherits_its_hashes_and_opens_no_file():
    paths = ["a.png", "b.png", "c.png"]
    write_tree("set", *paths)
    split = Split.from_files("train", "set", paths)
    content_hashes = split.content_hashes
    pixel_hashes = split.pixel_hashes
    shutil.rmtree("set")

    part = split.take(np.array([2, 0]))
    assert np.array_equal(part.content_hashes, content_hashes[[2, 0]])
    assert np.array_equal(part.pixel_hashes, pixel_hashes[[2, 0]])
