"""The two download functions of huggingface_hub, on folders, with a cache of the real layout."""

import shutil
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects


class FakeHub:
    def __init__(self, root, monkeypatch):
        self.cache, self.is_online = root / "cache", True
        self._root, self._heads, self._commits = root, {}, 0
        for name in ("hf_hub_download", "snapshot_download"):
            monkeypatch.setattr(huggingface_hub, name, getattr(self, name))

    def publish(self, name, folder):
        self._commits += 1
        self._heads[name] = f"{self._commits:040}"
        shutil.copytree(folder, self._root / self._heads[name])

    def fetched(self):
        return {path.name for path in self.cache.rglob("*") if path.is_file()}

    def snapshot_download(
        self, name, *, revision, allow_patterns, cache_dir=None, local_files_only=False
    ):
        assert cache_dir in (None, self.cache)
        if name not in self._heads:
            raise OSError("404 Repository Not Found")
        commit, repository = revision or self._heads[name], f"models--{name.replace('/', '--')}"
        remote, local = self._root / commit, self.cache / repository / "snapshots" / commit
        files = [str(path.relative_to(remote)) for path in remote.rglob("*") if path.is_file()]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            if not (local / file).exists():
                if local_files_only or not self.is_online:
                    raise errors.LocalEntryNotFoundError(f"The hub is out of reach: {file}")
                (local / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(remote / file, local / file)
        if revision is None:
            (self.cache / repository / "refs").mkdir(parents=True, exist_ok=True)
            (self.cache / repository / "refs" / "main").write_text(commit)
        return str(local)

    def hf_hub_download(self, name, file, revision=None):
        path = Path(self.snapshot_download(name, revision=revision, allow_patterns=[file]), file)
        if not path.exists():
            raise errors.EntryNotFoundError(file)
        return str(path)
