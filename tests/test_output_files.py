import stat
import subprocess
import sys

import pytest

from partnet import PartnetError
from partnet.cache import clear_cache
from partnet.files import get_temporary_path
from partnet.output_files import check_output, write_output, write_output_text


def test_write_output_replaces_its_own_unchanged_file(tmp_path):
    for text in ("first", "second", "second", "third"):
        write_output_text(tmp_path / "out.csv", text)
        assert (tmp_path / "out.csv").read_text() == text


@pytest.mark.parametrize("history", ["edited", "foreign", "copied", "cache cleared"])
def test_write_output_refuses_other_files_unless_overwrite(tmp_path, empty_cache, history):
    path = tmp_path / "out.csv"
    if history != "foreign":
        write_output_text(tmp_path / "original.csv" if history == "copied" else path, "wren")
    if history == "cache cleared":
        clear_cache()
    expected = "wrem" if history == "edited" else "wren"
    path.write_text(expected)
    with pytest.raises(PartnetError, match="--overwrite"):
        write_output_text(path, "new")
    assert path.read_text() == expected
    write_output_text(path, "new", overwrite=True)
    assert path.read_text() == "new"


def test_write_output_keeps_an_edit_made_during_the_write(tmp_path):
    path = tmp_path / "out.csv"
    write_output_text(path, "first")
    with pytest.raises(PartnetError, match="already exists"), write_output(path) as temporary_path:
        temporary_path.write_text("second")
        path.write_text("edited")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["edited"]


def test_write_output_with_unusable_cache_writes_once_then_refuses(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PARTNET_CACHE", str(tmp_path / "file" / "cache"))
    write_output_text(tmp_path / "out.csv", "first")
    with pytest.raises(PartnetError, match="already exists"):
        write_output_text(tmp_path / "out.csv", "second")
    assert (tmp_path / "out.csv").read_text() == "first"


def test_write_output_follows_symbolic_links_and_keeps_the_mode(tmp_path):
    link, target = tmp_path / "link.csv", tmp_path / "shared" / "target.csv"
    link.symlink_to(target)
    write_output_text(link, "first")
    target.chmod(0o600)
    write_output_text(link, "second")
    assert link.is_symlink() and target.read_text() == "second"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_write_output_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_output_text("~/out.csv", "text")
    assert (tmp_path / "out.csv").read_text() == "text"


def test_write_output_removes_only_the_temporaries_of_killed_processes(tmp_path):
    path = tmp_path / "out.csv"
    script = (
        "import os, sys; from partnet.output_files import write_output\n"
        "with write_output(sys.argv[1]) as path: path.write_text('partial'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == 9
    assert [file.read_text() for file in tmp_path.iterdir()] == ["partial"]
    others = {get_temporary_path(path), tmp_path / ".out.csv.tmp"}
    for other in others:
        other.touch()
    write_output_text(path, "text")
    assert set(tmp_path.iterdir()) == {path, *others}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("out.txt", "must end in .csv"),
        ("directory.csv", "not a regular file"),
        ("input.csv", "would replace this input"),
        ("input.csv/out.csv", "not a directory"),
        ("x" * 300 + ".csv", "too long"),
    ],
)
def test_check_output_rejects_unusable_paths_even_with_overwrite(tmp_path, name, message):
    (tmp_path / "directory.csv").mkdir()
    (tmp_path / "input.csv").write_text("path")
    with pytest.raises(PartnetError, match=message):
        check_output(tmp_path / name, overwrite=True, suffixes=[".csv"], inputs=[None, tmp_path / "input.csv"])
