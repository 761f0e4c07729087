"""Which reader a path needs."""

from collections.abc import Iterator
from pathlib import Path

from vitpe.data.config import DataConfig
from vitpe.data.readers import hugging_face, shards, webdataset
from vitpe.data.readers.folders import read_folder, read_table_of_files
from vitpe.data.readers.listing import list_folder
from vitpe.data.readers.named import read_packed
from vitpe.data.readers.table_files import SUFFIXES
from vitpe.data.split import DatasetSplits
from vitpe.errors import UserError


def read_path(path: Path, config: DataConfig, prefer_test: bool = False) -> DatasetSplits:
    if not path.is_dir():
        files = [path] if path.is_file() else shards.expand(path)
    elif packed := read_packed(path):
        return packed
    elif any((path / marker).is_file() for marker in hugging_face.MARKERS) and next(path.glob("**/*.arrow"), None):
        return hugging_face.read_saved(path, config, prefer_test)
    # Images come first, since the archive that they were unpacked from may still be there.
    elif any(_images_by_folder(path)) or not (
        files := sorted(path.glob("**/[!.]*.parquet")) or sorted(path.glob("**/[!.]*.tar"))
    ):
        return read_folder(path, config, prefer_test)

    suffix = files[0].suffix.lower()
    if suffix == ".tar":
        return webdataset.read_shards(files, path, config, prefer_test)
    if suffix == ".parquet" and hugging_face.holds_images(files[0]):
        return hugging_face.read_parquet(files, path, config, prefer_test)
    if suffix in SUFFIXES and len(files) == 1:
        return read_table_of_files(files[0], config, prefer_test)
    raise UserError(
        f"vitpe cannot read {path} as data. Give a folder, one table ({', '.join(SUFFIXES)}), parquet files or plain "
        ".tar shards. Unpack an archive, and save a spreadsheet as CSV."
    )


def _images_by_folder(folder: Path, depth: int = 0) -> Iterator[bool]:
    """Lazily, so that a folder of images costs one listing. A picture beside a README does not count."""
    folders, images = list_folder(folder)
    yield len(images) > (depth == 0)
    for name in folders if depth < 8 else ():
        yield from _images_by_folder(folder / name, depth + 1)
