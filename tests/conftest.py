import os
import sys
from types import SimpleNamespace

import pytest
from helpers import TINY, TINY_PAPER, write_classes
from hypothesis import settings

import partnet
from partnet.cli.app import main

os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Tests compare with true float32, on a GPU too.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARTNET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """Start with an empty cache, and return a function that starts another."""

    def use_new_cache():
        directory = tmp_path_factory.mktemp("cache")
        monkeypatch.setenv("PARTNET_CACHE", str(directory))
        return directory

    use_new_cache()
    return use_new_cache


@pytest.fixture(scope="session")
def discs(tmp_path_factory):
    root = tmp_path_factory.mktemp("discs")
    write_classes(root / "train", 10)
    write_classes(root / "test", 4, seed=1)
    return root


@pytest.fixture(scope="session")
def model(discs, tmp_path_factory):
    return partnet.train(discs, tmp_path_factory.mktemp("models") / "tiny", settings=TINY)


@pytest.fixture(scope="session")
def paper_model(discs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "paper"
    return partnet.train(discs, directory, recipe="paper-resnet34", settings=TINY_PAPER)


@pytest.fixture(params=["model", "paper_model"])
def either_model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process, which saves importing torch again."""

    def run_in_process(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["partnet", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        code = exit_info.value.code
        message = code if isinstance(code, str) else ""
        return SimpleNamespace(code=1 if message else code, out=out, err=err + message)

    return run_in_process
