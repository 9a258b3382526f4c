"""Archives that only a subverted guest would send, so they go straight to the unpacker."""

from __future__ import annotations

import os
import stat
import tarfile
from pathlib import Path
from tarfile import CHRTYPE, DIRTYPE, FIFOTYPE, LNKTYPE, REGTYPE, SYMTYPE

import pytest
from warmfork import UnsafeArchive, WarmforkWarning
from warmfork._transport import Blocking, finish
from warmfork._unpack import Unpacker


def entry(name: str, kind: bytes = REGTYPE, to: str = "", mode: int = 0o644) -> bytes:
    header = tarfile.TarInfo(name)
    header.type, header.linkname, header.mode = kind, to, mode
    content = b"new".ljust(512, b"\0") if kind == REGTYPE else b""
    header.size = 3 if content else 0
    return header.tobuf(tarfile.PAX_FORMAT) + content


def unpack(root: Path, archive: bytes) -> None:
    """Unpacks into `root/target`, and checks that nothing beside that has changed."""
    pieces = (archive[start : start + 100] for start in range(0, len(archive), 100))

    async def read() -> bytes:
        return next(pieces, b"")

    (root / "outside").write_text("old")
    before = (root / "outside").stat(), root.stat().st_mode
    try:
        finish(Unpacker(Blocking(), read).unpack(str(root / "target")))
    finally:
        assert sorted(os.listdir(root)) == ["outside", "target"]
        assert ((root / "outside").stat(), root.stat().st_mode) == before
        assert (root / "outside").read_text() == "old"


END = bytes(1024)
huge_name = tarfile.TarInfo("name")
huge_name.type, huge_name.size = tarfile.GNUTYPE_LONGNAME, 1 << 32

REFUSED = {
    "climbs": (entry("a/../../outside") + END, "outside the folder"),
    "climbs in a long name": (entry("a/" * 60 + "../" * 61 + "outside") + END, "outside the"),
    "through its own link": (entry("link", SYMTYPE, ".") + entry("link/x") + END, "through"),
    "a hard link out": (entry("link", LNKTYPE, "../outside") + END, "outside the folder"),
    "a hard link to a link": (
        entry("a/up", SYMTYPE, "..") + entry("up", LNKTYPE, "a/up") + END,
        "not a file",
    ),
    "the target as a link": (entry(".", SYMTYPE, "x") + END, "replace the target"),
    "a huge name": (huge_name.tobuf(tarfile.GNU_FORMAT), "malformed"),
    "not an archive": (b"x" * 1024, "malformed"),
    "no end": (entry("a"), "too soon"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_it_is_refused(tmp_path: Path, case: str) -> None:
    archive, reason = REFUSED[case]
    with pytest.raises(UnsafeArchive, match=reason):
        unpack(tmp_path, archive)


def test_an_absolute_name_is_refused(tmp_path: Path) -> None:
    with pytest.raises(UnsafeArchive):
        unpack(tmp_path, entry(str(tmp_path / "outside")) + END)


def test_links_that_were_there_are_not_followed(tmp_path: Path) -> None:
    target = tmp_path / "target"
    target.mkdir()
    (target / "up").symlink_to("..")
    (target / "file").symlink_to("../outside")
    for through in (entry("up/outside"), entry("up", DIRTYPE), entry("x", LNKTYPE, "up/outside")):
        with pytest.raises(UnsafeArchive):
            unpack(tmp_path, through + END)
    unpack(tmp_path, entry("file") + END)
    assert (target / "file").read_text() == "new"


def test_what_is_dangerous_is_left_out(tmp_path: Path) -> None:
    kept = [
        entry(".", DIRTYPE, mode=0o777),
        entry("a", DIRTYPE, mode=0o3755),
        entry("a/é", mode=0o6755),
        entry("a/top", SYMTYPE, ".."),
        entry("twin", LNKTYPE, "a/é"),
    ]
    left_out = [
        entry("device", CHRTYPE),
        entry("pipe", FIFOTYPE),
        entry("absolute", SYMTYPE, str(tmp_path)),
        entry("up", SYMTYPE, ".."),
        entry("chained", SYMTYPE, "a/top/.."),
        entry("a/chained", SYMTYPE, "top/.."),
    ]
    target = tmp_path / "target"
    target.mkdir(0o700)
    with pytest.warns(WarmforkWarning) as warnings:
        unpack(tmp_path, b"".join(kept + left_out) + END)
    assert len(warnings) == len(left_out)
    assert (sorted(os.listdir(target)), sorted(os.listdir(target / "a"))) == (
        ["a", "twin"],
        ["top", "é"],
    )
    modes = [stat.S_IMODE((target / name).stat().st_mode) for name in (".", "a", "twin")]
    assert modes == [0o700, 0o755, 0o755]


def test_half_a_file_does_not_replace_a_whole_one(tmp_path: Path) -> None:
    unpack(tmp_path, entry("file") + END)
    with pytest.raises(UnsafeArchive):
        unpack(tmp_path, entry("file")[:513])
    assert [path.read_text() for path in (tmp_path / "target").iterdir()] == ["new"]
