"""Where a checkpoint is built: DIR.partial, which outlives an interruption."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from slantile._files import read_json_object
from slantile.models import checkpoint, storage

_JOB = "job.json"


def check_destination(output: Path, force: bool) -> None:
    """Only an empty folder is replaced or, when forced, one with nothing but a checkpoint in it."""
    if not output.exists():
        return
    if not output.is_dir():
        raise ValueError(f"{output} exists and is not a folder")
    if os.path.ismount(output) or output.samefile(Path.cwd()):
        raise ValueError(f"{output} cannot be replaced; name a new folder inside it")
    names = {entry.name for entry in output.iterdir()}
    if names and not force:
        raise ValueError(f"{output} exists; name another folder, or replace it with --force")
    if checkpoint.MANIFEST in names:
        path = output / checkpoint.MANIFEST
        listed = checkpoint.field(path, read_json_object(path), "files", dict)
        names -= {checkpoint.MANIFEST, *storage.SUPPORT_FILES, *listed}
    if names:
        raise ValueError(f"{output} holds {min(names)}, which is no part of a checkpoint of ours")


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Workspace:
    """`draft` is the checkpoint so far. Beside it lie the job, its tokens and notes on blocks."""

    def __init__(self, output: Path) -> None:
        self.output = Path(os.path.realpath(output))
        self.folder = self.output.with_name(self.output.name + ".partial")
        self.draft = self.folder / "model"

    @contextlib.contextmanager
    def held_for(self, job: Mapping[str, Any]) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"{self.folder} is in use by another run") from None
            self._claim(job)
            yield
        finally:
            os.close(descriptor)

    def _claim(self, job: Mapping[str, Any]) -> None:
        path = self.folder / _JOB
        if path.exists():
            earlier = read_json_object(path)
            if changed := [key for key in job if earlier.get(key) != job[key]]:
                raise ValueError(
                    f"{self.folder} holds an unfinished run with another {changed[0]} "
                    f"({earlier.get(changed[0])}); repeat that command, or remove the folder"
                )
        elif any(not entry.name.startswith(".slantile-") for entry in self.folder.iterdir()):
            raise ValueError(f"{self.folder} is needed for the work, and holds something else")
        else:
            checkpoint.write_json(path, job)
        self.draft.mkdir(exist_ok=True)
        for abandoned in self.draft.glob(".slantile-*"):  # by a killed run, in mid-write
            shutil.rmtree(abandoned)

    def note_path(self, name: str) -> Path:
        return self.folder / f"{name}.json"

    def recall(self, name: str) -> dict[str, Any] | None:
        """The note of a finished file."""
        path = self.note_path(name)
        done = path.exists() and (self.draft / f"{name}.safetensors").exists()
        return read_json_object(path) if done else None

    def publish(self, force: bool) -> None:
        check_destination(self.output, force)
        _sync(self.draft)
        replaced = self.folder / "replaced"
        if self.output.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            self.output.rename(replaced)
        try:
            self.draft.rename(self.output)
        except BaseException:
            if replaced.exists() and not self.output.exists():
                replaced.rename(self.output)
            raise
        _sync(self.output.parent)
        shutil.rmtree(self.folder)
