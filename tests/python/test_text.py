"""Taking sequences from a text file of any size."""

import os
import threading
import tracemalloc

import pytest

from slantile import _text

LINES = "".join(f"Line {n}, café.\n" for n in range(4000))


def sequences(text):
    return _text.spread_sequences(text, None, lambda part: list(map(ord, part)), [0], 5, 20)


@pytest.mark.parametrize("saved", ["plain", "from Windows", "pipe"])
def test_reading_only_some_of_a_file_gives_the_same_sequences(saved, tmp_path, monkeypatch):
    expected, path = sequences(LINES), tmp_path / "text"
    monkeypatch.setattr(_text, "_CHUNK", 97)
    if saved == "pipe":
        os.mkfifo(path)
        threading.Thread(target=path.write_bytes, args=[LINES.encode()], daemon=True).start()
    elif saved == "plain":
        path.write_bytes(LINES.encode())
    else:
        path.write_bytes(LINES.replace("\n", "\r\n").encode("utf-8-sig"))
    assert sequences(_text.read_spread(path, 5, 20)) == expected
    assert "".join(map(chr, expected[4][1:])) in LINES[len(LINES) * 3 // 4 :]


def test_memory_follows_the_tokens_and_not_the_file(tmp_path):
    with (tmp_path / "text").open("wb") as file:
        file.writelines([LINES.encode()] * 600)
    tracemalloc.start()
    try:
        assert len(sequences(_text.read_spread(tmp_path / "text", 5, 20))) == 5
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "text").stat().st_size / 5
    finally:
        tracemalloc.stop()
