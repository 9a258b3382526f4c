from __future__ import annotations

import filecmp
import os
import stat
import tracemalloc
from pathlib import Path

import pytest
from support import ODD_TEXTS
from warmfork import Conflict, NotFound, Sandbox, WarmforkWarning


def described(folder: Path) -> dict[Path, object]:
    def describe(path: Path) -> object:
        if path.is_symlink():
            return os.readlink(path)
        status = path.stat()
        return status.st_mode, int(status.st_mtime), path.is_file() and path.read_bytes()

    return {path.relative_to(folder): describe(path) for path in folder.rglob("*")}


def test_odd_names_stay_text(sandbox: Sandbox) -> None:
    for name in ODD_TEXTS:
        sandbox.files.write(f"/tmp/new/{name}", name)
        assert sandbox.files.read_text(f"/tmp/new/{name}") == name
    assert [file.name for file in sandbox.files.list("/tmp/new")] == sorted(ODD_TEXTS)


def test_files_are_made_moved_and_removed(sandbox: Sandbox) -> None:
    files = sandbox.files
    files.mkdir("/tmp/a/b", mode=0o750, user="root")
    files.write("/tmp/a/one", bytes(range(256)), mode=0o600, user="root")
    files.write("/tmp/a/empty", b"")
    files.move("/tmp/a/one", "/tmp/a/two", user="root")
    listed = [(file.name, file.kind, file.mode) for file in files.list("/tmp/a")]
    assert listed == [("b", "folder", 0o750), ("empty", "file", 0o644), ("two", "file", 0o600)]
    assert (files.read("/tmp/a/two"), files.stat("/tmp/a/two").size) == (bytes(range(256)), 256)
    assert files.read("/tmp/a/empty") == b""
    with pytest.raises(Conflict):
        files.remove("/tmp/a")
    files.remove("/tmp/a", recursive=True)
    with pytest.raises(NotFound) as missing:
        files.read("/tmp/a/two")
    assert missing.value.code == "file_not_found"


def test_a_folder_comes_back_as_it_went(sandbox: Sandbox, tmp_path: Path) -> None:
    source = tmp_path / "source"
    deep = source / ("long" * 30) / "locked"
    deep.mkdir(parents=True)
    for size, name in enumerate([*ODD_TEXTS, os.fsdecode(b"caf\xe9")]):
        (deep / name).write_bytes(os.urandom(256 * size))
    (source / "run").write_text("#!/bin/sh\necho ran")
    (source / "run").chmod(0o751)
    os.utime(source / "run", (10**9, 10**9))
    (source / "far").symlink_to(deep.relative_to(source) / "-rf")
    (deep / "up").symlink_to("../../run")
    deep.chmod(0o555)
    # The daemon does not promise a folder's time.
    expected = {path: it for path, it in described(source).items() if not (source / path).is_dir()}

    sandbox.files.upload(source, "/tmp/copy")
    assert sandbox.exec(["/tmp/copy/run"]).stdout == "ran\n"
    sandbox.exec("ln -s copy /tmp/link")
    for path in ("/tmp/copy", "/tmp/link"):
        sandbox.files.download(path, tmp_path / "back")
        assert described(tmp_path / "back").keys() == described(source).keys()
        assert expected.items() <= described(tmp_path / "back").items()
    assert (tmp_path / "back" / deep.relative_to(source)).stat().st_mode == deep.stat().st_mode


def test_a_file_keeps_its_mode_but_not_setuid(sandbox: Sandbox, tmp_path: Path) -> None:
    (tmp_path / "tool").write_text("x")
    (tmp_path / "tool").chmod(0o750)
    sandbox.files.upload(tmp_path / "tool", "/tmp/tool")
    assert sandbox.files.stat("/tmp/tool").mode == 0o750
    assert sandbox.exec("chmod 4711 /tmp/tool && ln -s tool /tmp/link").ok
    assert sandbox.files.stat("/tmp/link").target == "tool"
    sandbox.files.download("/tmp/link", tmp_path / "new" / "tool")
    assert (tmp_path / "new" / "tool").lstat().st_mode == stat.S_IFREG | 0o711


def test_a_link_out_of_a_folder_is_left_out(sandbox: Sandbox, tmp_path: Path) -> None:
    assert sandbox.exec("mkdir /tmp/out && cd /tmp/out && ln -s ../beside link && touch file").ok
    with pytest.warns(WarmforkWarning, match="link"):
        sandbox.files.download("/tmp/out", tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["file"]


def test_a_refused_upload_says_why(sandbox: Sandbox, tmp_path: Path) -> None:
    (tmp_path / "large").write_bytes(bytes(16 << 20))
    with pytest.raises(Conflict):
        sandbox.files.upload(tmp_path / "large", "/etc/passwd/below")
    with pytest.raises(FileNotFoundError):
        sandbox.files.upload(tmp_path / "missing", "/tmp/missing")


@pytest.mark.parametrize("part", ["", "large"], ids=["folder", "file"])
def test_transfers_take_constant_memory(sandbox: Sandbox, tmp_path: Path, part: str) -> None:
    source, back, size = tmp_path / "source", tmp_path / "back", 48 << 20
    source.mkdir()
    (source / "large").write_bytes(os.urandom(size))
    tracemalloc.start()
    try:
        sandbox.files.upload(source / part, "/tmp/copy")
        sandbox.files.download("/tmp/copy", back / part)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size / 3
    assert filecmp.cmp(source / "large", back / "large", shallow=False)
