import json
import subprocess
import sys

import pytest
from helpers import TINY, to_set_options, write_image

import partnet
from partnet.progress import track_progress


def test_help_imports_no_heavy_library():
    script = "import sys, partnet.cli.app; print({'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_predict_imports_no_library_that_an_exported_model_does_not_need():
    libraries = {"torch", "scipy", "jinja2", "pandas"}
    script = f"import sys, partnet.cli.prediction_run, partnet.loading; print({libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_command_and_python_api_agree(model, discs, tmp_path, cli):
    assert cli("train", discs, "-o", tmp_path / "m", *to_set_options(TINY)).code == 0
    assert partnet.load(tmp_path / "m").id == model.id

    cli("predict", tmp_path / "m", discs / "test", "-o", tmp_path / "out.jsonl", "--float32")
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert records == [prediction.as_json() for prediction in model.predict_many(discs / "test")]

    result = cli("evaluate", tmp_path / "m", discs, "--json", "--float32", "-o", tmp_path / "saved.jsonl")
    assert json.loads(result.out) == json.loads(json.dumps(model.evaluate(discs).as_json()))
    assert "Top-1: 100.00% of 12 images" in cli("evaluate", tmp_path / "saved.jsonl", discs).out


def test_missing_extra_error_has_the_install_command(model, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install ".[serve]"' in cli("serve", model.path).err


def test_missing_torch_gives_an_error_without_a_traceback(discs, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from partnet.cli.app import main; main()"
    arguments = [sys.executable, "-c", script, "train", discs, "-o", tmp_path / "m"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert result.returncode == 1 and "pip install" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("name", ["a.png", "missing.png", "missing directory"])
def test_escape_sequences_in_file_names_stay_text(model, tmp_path, cli, name):
    write_image(tmp_path / "\x1b[2J\x9b\ra.png")
    result = cli("predict", model.path, tmp_path / f"\x1b[2J\x9b\r{name}")
    text = result.out.replace("\r\n", "\n") + result.err
    assert r"\x1b[2J\x9b\r" in text and not set(text) & set("\x1b\x9b\r")


def test_escape_sequences_in_labels_stay_text(tmp_path, cli):
    path = write_image(tmp_path / "data" / "\x1b[31mred" / "a.png")
    (tmp_path / "saved.jsonl").write_text(json.dumps({"path": str(path), "label": "\x1b[2J"}))
    result = cli("evaluate", tmp_path / "saved.jsonl", tmp_path / "data")
    assert r"\x1b[31mred" in result.out and "\x1b" not in result.out + result.err


def test_python_api_prints_only_warnings_and_escapes_them():
    script = (
        "import logging, partnet.progress; logger = logging.getLogger('partnet.data');"
        "logger.info('hidden'); logger.warning('%s', chr(27)); logging.basicConfig(); logger.warning(chr(27))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True, stderr=subprocess.STDOUT)
    assert output.splitlines() == [r"\x1b", r"WARNING:partnet.data:\x1b"]


def test_python_api_prints_no_progress_outside_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr("partnet.progress.LOG_INTERVAL_SECONDS", 0)
    with track_progress("Predicting", 2) as advance:
        advance(1)
    assert capsys.readouterr() == ("", "")
