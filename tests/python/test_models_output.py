"""Quantising's output folder: resuming, replacing, permissions and a full disk."""

import errno
import os
import resource
import shutil
import signal
import stat
import types
from pathlib import Path

import pytest
from tiny_models import (
    build,
    contents,
    quantize,
    save,
    tensors_of,
)

from slantile import models

FULL = bool(os.environ.get("SLANTILE_TEST_FULL"))


def stop_after_first_block(progress):
    if progress.error is not None:
        raise KeyboardInterrupt


def test_an_interrupted_run_resumes_to_the_same_bits(source, finished, tmp_path):
    """The second block then follows a loaded first one, so saving and loading changed nothing."""
    output, seen = tmp_path / "out", []
    with pytest.raises(KeyboardInterrupt):
        quantize(source, output, stop_after_first_block)
    assert not output.exists()
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"unfinished run with another scheme \(w4a8\)"):
        quantize(source, output, scheme="w4a4")
    with pytest.raises(ValueError, match="unfinished, or cut short"):
        models.load(tmp_path / "out.partial" / "model")
    assert contents(tmp_path) == before

    quantize(source, output, seen.append)
    assert [p.done for p in seen if p.error is not None] == [2]
    assert tensors_of(output) == tensors_of(finished)
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("kind", ["llama", "granitemoe"])
@pytest.mark.parametrize("phase", ["sampling", "measuring", "quantising"])
def test_a_run_resumes_from_any_phase(kind, phase, tmp_path):
    source, settings = save(build(kind), tmp_path / "source"), models.Settings(samples=4, length=16)

    def stop(progress):
        if progress.phase == phase and progress.done > progress.total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        models.quantize(source, tmp_path / "out", settings, report=stop)
    for name in ("out", "fresh"):
        models.quantize(source, tmp_path / name, settings)
    assert tensors_of(tmp_path / "out") == tensors_of(tmp_path / "fresh")


def test_a_run_that_is_killed_at_any_write_resumes(source, finished, tmp_path, monkeypatch):
    """A kill leaves what a copy of the folders holds, just before a rename or a removal."""
    work, copies = tmp_path / "work", []
    (shutil.copytree(finished, work / "out") / "config.json").chmod(0o400)

    def copying(change):
        def changed(path, *args, **kwargs):
            copies.append(shutil.copytree(work, tmp_path / str(len(copies))))
            return change(path, *args, **kwargs)

        return changed

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(Path, name, copying(getattr(Path, name)))
        quantize(source, work / "out", force=True)

    def has_blocks(left):
        notes, tensors = "out.partial/block-000.json", "out.partial/model/block-000.safetensors"
        return (left / notes).exists() and (left / tensors).exists()

    # By default: the first write, and each side of the first block and of the final rename.
    turns = [i for i in range(1, len(copies)) if has_blocks(copies[i]) != has_blocks(copies[i - 1])]
    chosen = range(len(copies)) if FULL else [0, *turns, *(i - 1 for i in turns)]
    assert len(turns) == 2
    for left in map(copies.__getitem__, chosen):
        if not has_blocks(left):
            other = shutil.copytree(left, left.with_suffix(".other"))
            quantize(source, other / "out", force=True, scheme="w8a8")
            assert list(other.iterdir()) == [other / "out"]
        assert tensors_of(quantize(source, left / "out", force=True)) == tensors_of(finished)
        assert list(left.iterdir()) == [left / "out"]
        assert stat.S_IMODE((left / "out/config.json").stat().st_mode) == 0o400


def test_two_runs_cannot_share_a_folder(source, tmp_path):
    def start_another(_):
        with pytest.raises(ValueError, match="in use by another run"):
            quantize(source, tmp_path / "out")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize(source, tmp_path / "out", start_another)


def test_only_a_checkpoint_is_replaced_and_only_by_force(source, finished, tmp_path):
    earlier = shutil.copytree(finished, tmp_path / "copy")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"exists; .* --force"):
        quantize(source, earlier)
    with pytest.raises(ValueError, match="no part of a checkpoint"):
        quantize(source, source, force=True)
    assert contents(tmp_path) == before
    (earlier / "notes.md").touch()
    with pytest.raises(ValueError, match=r"holds notes\.md"):
        quantize(source, earlier, force=True)
    (earlier / "notes.md").unlink()
    quantize(source, earlier, force=True, scheme="w4a4")
    assert models.load(earlier).model.layers[0].mlp.up_proj.format == "int4"

    (tmp_path / "new.partial").mkdir()
    (tmp_path / "new.partial" / "mine").touch()
    with pytest.raises(ValueError, match="holds something else"):
        quantize(source, tmp_path / "new")


def test_the_users_files_in_the_work_folder_are_kept(source, tmp_path):
    work = tmp_path / "out.partial"

    def add_files(_):
        (work / "replaced").mkdir(exist_ok=True)
        for name in ("block-notes.json", "replaced/log", "model/README"):
            (work / name).write_text("mine")

    (tmp_path / "out").mkdir()
    quantize(source, tmp_path / "out", add_files)
    left = {str(path): data for path, data in contents(work).items()}
    assert left == {"block-notes.json": b"mine", "replaced": False, "replaced/log": b"mine"}
    assert (tmp_path / "out" / "README").read_text() == "mine"


def test_permissions_are_kept_during_the_work_and_after_it(source, tmp_path):
    output, seen = tmp_path / "out", set()

    def mode(path):
        return stat.S_IMODE(path.stat().st_mode)

    output.mkdir(0o700)
    quantize(source, output, lambda _: seen.add(mode(tmp_path / "out.partial")))
    assert seen == {mode(output)} == {0o700}

    group = 1 if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()])
    os.chown(output, -1, group)
    output.chmod(0o750)
    (output / "outer.safetensors").chmod(0o600)
    quantize(source, output, force=True)
    assert (mode(output), output.stat().st_gid) == (0o750, group)
    assert mode(output / "outer.safetensors") == 0o600


def test_a_full_disk_keeps_the_finished_blocks(source, finished, tmp_path, monkeypatch):
    output, limits = tmp_path / "out", resource.getrlimit(resource.RLIMIT_FSIZE)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
        with pytest.raises(OSError, match="1000 are free") as refusal:
            quantize(source, output)
    assert refusal.value.errno == errno.ENOSPC

    def fill_the_disk(progress):
        if progress.error is not None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))

    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        with pytest.raises(OSError, match=r"block-001\.safetensors could not be written"):
            quantize(source, output, fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not output.exists()
    assert set(tensors_of(tmp_path / "out.partial/model")) == {
        "outer.safetensors",
        "block-000.safetensors",
    }
    assert tensors_of(quantize(source, output)) == tensors_of(finished)
