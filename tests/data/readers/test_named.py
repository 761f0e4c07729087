"""Finding, downloading and reading the named datasets. Downloads come from a server on loopback."""

import errno
import hashlib
import http.server
import io
import pickle
import shutil
import socket
import tarfile
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from torchvision.datasets import Imagenette

import vitpe
from tests.support.builders import write_tree
from vitpe.data.config import DataConfig
from vitpe.data.readers import named
from vitpe.data.readers.dataset import read_dataset
from vitpe.errors import UserError


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Return a function that packs the folder `content` and serves it as the archive of a named dataset."""
    (tmp_path / "served").mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = http.server.HTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=tmp_path / "served"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(name):
        archive = Path(shutil.make_archive(f"served/{name}", "gztar", "content"))
        url = f"http://127.0.0.1:{server.server_port}/{archive.name}"
        monkeypatch.setitem(named.DOWNLOADS, name, replace(named.DOWNLOADS[name], url=url, md5=None))
        return archive

    yield publish
    server.shutdown()
    server.server_close()


def write_cifar(name, root, monkeypatch):
    """Write a tiny CIFAR in the real format, and set torchvision's checksums to those of its files."""
    cifar_class = named.DOWNLOADS[name].cifar_class
    folder = Path(root, cifar_class.base_folder)
    folder.mkdir(parents=True)

    def write(file, content):
        (folder / file).write_bytes(pickle.dumps(content))
        return [file, hashlib.md5((folder / file).read_bytes()).hexdigest()]

    red = np.repeat(np.array([[255, 0, 0]] * 4, np.uint8), 1024, axis=1)
    key = "labels" if name == "cifar10" else "fine_labels"
    monkeypatch.setattr(cifar_class, "train_list", [write("train", {"data": red, key: [0, 1, 1, 0]})])
    monkeypatch.setattr(cifar_class, "test_list", [write("test", {"data": red[:2] // 2, key: [1, 0]})])
    _, meta_md5 = write(cifar_class.meta["filename"], {cifar_class.meta["key"]: ["cat", "dog"]})
    monkeypatch.setitem(cifar_class.meta, "md5", meta_md5)


def read(name):
    return read_dataset(DataConfig(dataset=name, root="cache"))


def test_the_built_in_sample_is_balanced_and_small():
    splits = read("fashion_sample")
    assert np.bincount(splits.train.labels).tolist() == [500] * 10
    assert np.bincount(splits.val.labels).tolist() == [100] * 10
    folder = named.find_or_download("fashion_sample", Path())
    assert sum(path.stat().st_size for path in folder.iterdir()) < 3e6


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_is_downloaded_once(name, serve, monkeypatch):
    write_cifar(name, "content", monkeypatch)
    archive = serve(name)
    read(name)
    archive.unlink()
    splits = read(name)
    assert splits.classes == ("cat", "dog")
    assert splits.val.labels.tolist() == [1, 0]
    assert splits.train.images.open(0).getpixel((5, 5)) == (255, 0, 0)


@pytest.mark.parametrize(("name", "kind"), [("cifar10", "CIFAR10DataModule"), ("cifar100", "CIFAR100DataModule")])
def test_a_cifar_datamodule_downloads_into_its_root(name, kind, serve, monkeypatch):
    write_cifar(name, "content", monkeypatch)
    archive = serve(name)
    data = getattr(vitpe, kind)(name)
    data.prepare_data()
    archive.unlink()
    data.setup("fit")
    ((images, labels),) = data.test_dataloader()
    assert data.classes == ["cat", "dog"]
    assert images.shape == (2, 3, 32, 32)
    assert labels.tolist() == [1, 0]


def test_a_folder_that_has_a_cifar_sets_name_is_not_ambiguous_if_it_holds_that_set(monkeypatch):
    write_cifar("cifar10", "cifar10", monkeypatch)
    assert read("cifar10").classes == ("cat", "dog")
    Path("cifar10").rename("cifar100")
    with pytest.raises(UserError, match=r"--data.dataset \./cifar100"):
        read("cifar100")


@pytest.mark.parametrize("dataset", ["cifar10", "data", "data/cifar-10-batches-py"])
def test_a_copy_that_the_user_has_is_reused(dataset, monkeypatch):
    write_cifar("cifar10", "data", monkeypatch)
    monkeypatch.setattr(named, "download_url", lambda *args: pytest.fail("downloaded"))
    assert len(read(dataset).train) == 4


@pytest.mark.parametrize("name", ["imagenette", "imagewoof"])
def test_a_truncated_archive_is_never_used_and_a_whole_one_is(name, serve):
    write_tree(f"content/{name}2-320", "train/a/1.png", "train/b/1.png", "val/b/1.png")
    archive = serve(name)
    whole = archive.read_bytes()
    archive.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UserError, match="fashion_sample"):
        read(name)
    assert not list(Path("cache").iterdir())
    archive.write_bytes(whole)
    assert read(name).val.labels.tolist() == [1]


def test_a_server_that_never_answers_ends_in_a_message_with_the_alternatives(cli, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(named, "CONNECTION_TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/cifar.tar.gz"
        monkeypatch.setitem(named.DOWNLOADS, "cifar10", replace(named.DOWNLOADS["cifar10"], url=url))
        message = cli.refusal("train", "--config", "quickstart", "--data.dataset", "cifar10", "--data.root", "cache")
    assert f"put it in {Path('cache').absolute()}" in message
    assert "--data.dataset /path" in message
    assert "--data.dataset fashion_sample" in message
    assert not Path("runs").exists()


def test_imagenette_has_torchvisions_checksum_and_a_download_is_checked_against_it(serve, monkeypatch):
    real = named.DOWNLOADS["imagenette"]
    assert (real.url, real.md5) == Imagenette._ARCHIVES["320px"]
    write_tree("content/imagenette2-320", "train/a/1.png", "train/b/1.png")
    serve("imagenette")
    monkeypatch.setitem(named.DOWNLOADS, "imagenette", replace(named.DOWNLOADS["imagenette"], md5=real.md5))
    with pytest.raises(UserError, match="corrupted"):
        read("imagenette")


def test_a_download_is_kept_when_extracting_it_fails(serve, monkeypatch, capsys):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_tree("content/imagewoof2-320", "train/a/1.png", "train/b/1.png")
    served = serve("imagewoof")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space"):
        patch.setattr(named.shutil, "copyfileobj", full_disk)
        patch.setattr(QuietHandler, "copyfile", lambda self, source, target: target.write(source.read()))
        read("imagewoof")
    assert f"With no network, put that file in {Path('cache').absolute()}" in capsys.readouterr().err
    served.unlink()
    assert len(read("imagewoof").train) == 2


def test_extracting_needs_no_filter_from_python_and_stays_in_its_folder(monkeypatch):
    write_tree("content/imagewoof2-320", "train/a/1.png", "train/b/1.png")
    Path("cache").mkdir()
    with tarfile.open("cache/imagewoof2-320.tgz", "w:gz") as archive:
        archive.add("content/imagewoof2-320", "imagewoof2-320")
        archive.addfile(tarfile.TarInfo("../../outside"), io.BytesIO())
    # As in Python 3.11.0 to 3.11.3.
    monkeypatch.setattr(tarfile.TarFile, "extractall", lambda self, path=".", members=None: None)
    assert len(read("imagewoof").train) == 2
    assert not list(Path().rglob("outside"))
    assert Path("cache/imagewoof2-320.tgz").exists()
