"""Replaces several files of a folder at one instant, so that a process that fails or is killed leaves no mixture.

A rename changes one name only. So the files pass through a work folder inside the folder:

new/      the files that are being written
old/      hard links to the files that they replace or remove
current   a symbolic link to old, and then to new

Each name in the folder first becomes a link through `current`, and still gives its old content. Turning `current` then
changes them all, and at last each link is replaced by its file. A link to nothing reads as a file that is absent.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

WORK = ".fastdecode-saving"


def replace_files(folder: Path, write: Callable[[Path], Iterable[str]]) -> None:
    """Call `write` with an empty folder, move what it wrote into `folder`, and remove the files that it names."""
    folder.mkdir(parents=True, exist_ok=True)
    folder = folder.resolve()
    work = folder / WORK
    with _alone_in(folder):
        _settle(folder)  # after a process that was killed
        try:
            (work / "new").mkdir(parents=True)
            removed = set(map(Path, write(work / "new")))
            names = sorted(removed | _files_in(work / "new"))
            if _keep_old(folder, names):
                for name in names:
                    _link(folder / name, to=work / "current" / name, work=work)
                _link(work / "current", to=work / "new", work=work)
            else:
                _rename_each(folder, names)
        finally:
            _settle(folder)


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Wait for other saves to this folder, where the file system has locks."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing isn't enough if the process has forked meanwhile
        os.close(descriptor)


def _files_in(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()}


def _link(path: Path, to: Path, work: Path) -> None:
    """Make `path` a symbolic link in one step. It is relative, so that the folder can be moved."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (work / "link").symlink_to(os.path.relpath(to, path.parent))
    (work / "link").replace(path)


def _keep_old(folder: Path, names: list[Path]) -> bool:
    """Make `current` give the files as they are now. Returns False if the file system lacks the links for that."""
    work = folder / WORK
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"fastdecode: can't save {name} in {folder}, which has a folder of that name")
        (work / "old" / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        for name in names:
            if (folder / name).is_symlink():  # as in the Hub's cache
                (work / "old" / name).symlink_to((folder / name).resolve())
            elif (folder / name).exists():
                (work / "old" / name).hardlink_to(folder / name)
        (work / "current").symlink_to("old", target_is_directory=True)
    except (OSError, NotImplementedError):
        return False
    return sys.platform != "win32"  # which can't rename over a link to a folder


def _rename_each(folder: Path, names: list[Path]) -> None:
    """Move the new files in one by one, and the configs last."""
    for name in sorted(names, key=lambda name: name.name.endswith("config.json")):
        _take(folder / WORK / "new" / name, folder / name)


def _take(source: Path, target: Path) -> None:
    """Move `source` over `target`, or remove `target` if there is no `source`."""
    if os.path.lexists(source):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
    else:
        target.unlink(missing_ok=True)


def _settle(folder: Path) -> None:
    """Replace each link through `current` by the file that it gives, and remove the work folder."""
    work = folder / WORK
    if not work.exists():
        return
    for name in _files_in(work / "old") | _files_in(work / "new"):
        path = folder / name
        if path.is_symlink() and WORK in path.readlink().parts:
            _take(work / "current" / name, path)
    shutil.rmtree(work)
