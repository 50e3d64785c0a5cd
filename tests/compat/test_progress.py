import os
import pty
import re
import sys

import pytest

import mesh
from mesh.experimental.tqdm_ray import tqdm


def test_a_log_gets_plain_lines_and_errors_wait_for_get(runtime, capsys):
    divide = mesh.remote(lambda number: 1 / number)
    refs = [divide.remote(number) for number in range(5)]
    assert mesh.progress(iter(refs * 2), "Dividing") == refs * 2
    assert len(mesh.wait(refs, num_returns=5, timeout=0)[0]) == 5
    written = capsys.readouterr().err
    assert re.search(r"^Dividing 5/5 in [\d.]+ s\n\Z", written, re.MULTILINE)
    assert "\r" not in written and "\x1b" not in written


def test_a_terminal_gets_a_bar_that_is_redrawn(runtime, monkeypatch):
    screen, terminal = pty.openpty()
    with open(terminal, "w", encoding="utf-8") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        mesh.progress([mesh.put(1), mesh.put(2)])
        written = b""
        while not written.endswith(b"\n"):
            written += os.read(screen, 4096)
    os.close(screen)
    first, last = written.decode().strip().split("\r")
    assert first.startswith("─" * 30 + " 0/2") and last.startswith("━" * 30 + " 2/2")


def test_no_refs_and_wrong_refs():
    assert mesh.progress([]) == []
    with pytest.raises(TypeError, match="not int"):
        mesh.progress([1])


def test_tqdm_counts(capsys):
    assert list(tqdm("abc", desc="Letters", unit="letters")) == ["a", "b", "c"]
    with tqdm() as bar:
        bar.update(1500)
    assert re.fullmatch(r"Letters 3/3 letters in .*\n1,500 in .*\n", capsys.readouterr().err)
