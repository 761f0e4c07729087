"""WebDataset shards: tar files in which the members that share a name up to its first dot are one sample.

Each shard's headers are read once, into an index. After that any image is one read away, so shards shuffle, share
among ranks and resume as files do. The format's own library reads only from start to end.
"""

import json
import os
import tarfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from vitpe.data.config import DataConfig
from vitpe.data.images.source import fingerprint_of
from vitpe.data.images.tar_members import TarMembers
from vitpe.data.readers.assemble import Listing, assemble
from vitpe.data.readers.image_finder import has_extension
from vitpe.data.readers.shards import by_split, read_columns
from vitpe.data.readers.split_names import choose_roles, not_used
from vitpe.data.readers.table_files import as_cell
from vitpe.data.split import DatasetSplits
from vitpe.errors import UserError, first_few, first_line
from vitpe.utils.atomic import write_atomically
from vitpe.utils.console import progress_bar

_TEXTS, _LONGEST_TEXT = ("cls", "cls2", "class", "label", "index", "txt", "json"), 2**20
# A smaller shard is indexed again sooner than its index would repay the litter.
_LEAST_BYTES_TO_KEEP_AN_INDEX = 2**26
# Each sample's key, its images' offsets and lengths by their endings, and its other fields.
Sample = tuple[str, dict[str, list[int]], dict[str, str]]


def read_shards(files: list[Path], origin: Path, config: DataConfig, prefer_test: bool) -> DatasetSplits:
    groups = by_split(files, origin)
    chosen = choose_roles(groups, prefer_test)
    train = _listing(chosen[0], groups[chosen[0]], origin, config, None) if chosen[0] else None
    val = _listing(chosen[1], groups[chosen[1]], origin, config, train) if chosen[1] else None
    return assemble(train, val, config, prefer_test, not_used(groups, chosen, origin))


def _listing(name: str, shards: list[Path], origin: Path, config: DataConfig, training: Listing | None) -> Listing:
    places, keys, fields = [], list[bytes](), dict[str, list[str]]()
    with progress_bar() as bar:
        task = bar.add_task(f"Indexing {name}", total=len(shards), detail="shards")
        for number, shard in enumerate(shards):
            for key, images, own in _index(shard, Path(config.root).expanduser() / "indexes"):
                ending = _image_ending(images, config, f"{shard}/{key}")
                for field, cell in own.items():
                    fields.setdefault(field, []).extend([""] * (len(keys) - len(fields[field])) + [cell])
                places.append((number, *images[ending]))
                keys.append(os.fsencode(f"{key}.{ending}"))
            bar.advance(task)
    if not keys:
        raise UserError(f"There are no images in {first_few([str(shard) for shard in shards])}.")
    members = TarMembers(str(origin), list(map(str, shards)), np.array(places, np.int64), np.array(keys, np.bytes_))
    listing, columns = (
        Listing(name, members, table=origin),
        {field: cells + [""] * (len(keys) - len(cells)) for field, cells in fields.items()},
    )
    if labels := read_columns(listing, columns, list(columns), config, training):
        listing.notes.append(f"Read {origin}: labels from each sample's {first_few(labels.columns)}.")
    return listing


def _image_ending(images: dict[str, list[int]], config: DataConfig, where: str) -> str:
    endings = [ending for ending in images if config.file_column in (None, ending)]
    if len(endings) != 1:
        raise UserError(f"{where} has the images {first_few(list(images))}. Choose one with --data.file_column.")
    return endings[0]


def _index(shard: Path, folder: Path) -> list[Sample]:
    kept = folder / f"{fingerprint_of([str(shard)], os.fsencode(shard))}.json"
    with suppress(OSError, ValueError):
        return json.loads(kept.read_bytes())
    try:
        samples = _scan(shard)
    except (OSError, tarfile.TarError) as error:
        raise UserError(
            f"Cannot read {shard}: {first_line(error)}. If it is compressed, unpack it to a plain .tar. "
            "Otherwise, copy or download it again."
        ) from error
    if shard.stat().st_size >= _LEAST_BYTES_TO_KEEP_AN_INDEX:
        with suppress(UserError):  # It only saves time.
            write_atomically(kept, json.dumps(samples))
    return samples


def _scan(shard: Path) -> list[Sample]:
    samples: dict[str, Sample] = {}
    with tarfile.open(shard, "r:") as members:
        for member in members:
            folder, _, name = member.name.rpartition("/")
            stem, _, ending = name.partition(".")
            if not (member.isfile() and stem):
                continue
            key = f"{folder}/{stem}".removeprefix("/")
            _, images, fields = samples.setdefault(key, (key, {}, {}))
            if has_extension(name):
                if ending in images:
                    raise UserError(f"{shard} holds {member.name} twice. Each sample needs a name of its own.")
                images[ending] = [member.offset_data, member.size]
            elif (
                (kind := ending.rpartition(".")[2].lower()) in _TEXTS
                and member.size <= _LONGEST_TEXT
                and (content := members.extractfile(member))
            ):
                fields |= _fields(kind, content.read(), f"{shard}/{member.name}")
        # tarfile takes a cut or a damaged header for the end, which is otherwise marked by zeros.
        members.fileobj.seek(members.offset)
        if members.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is cut short or damaged")
    return [sample for sample in samples.values() if sample[1]]


def _fields(ending: str, content: bytes, where: str) -> dict[str, str]:
    try:
        value: Any = json.loads(content) if ending == "json" else content.decode("utf-8-sig")
    except (ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {where}: {first_line(error)}") from error
    return {
        key: as_cell(own)
        for key, own in (value.items() if isinstance(value, dict) else [(ending, value)])
        if not isinstance(own, dict)
    }
