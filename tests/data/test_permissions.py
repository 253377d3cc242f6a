import os
import re
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import write_classes

from partnet import PartnetError, Reading, load
from partnet.config.loading import load_recipe
from partnet.data.sources import read_dataset

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="It needs POSIX permissions")
NOBODY = 65534


@pytest.fixture
def root():
    """A data set that other users can read, unlike one in `tmp_path`."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        write_classes(Path(directory, "train"), 2)
        write_classes(Path(directory, "test"), 2)
        yield Path(directory)


@contextmanager
def expect_permission_error(directory):
    """Make `directory` listable but not searchable, as `chmod -R 644` does."""
    user = os.geteuid()
    directory.chmod(0o644)
    os.seteuid(user or NOBODY)  # Root is denied nothing.
    try:
        with pytest.raises(PartnetError, match=f"{re.escape(str(directory.parent))}.*: Permission denied"):
            yield
    finally:
        os.seteuid(user)
        directory.chmod(0o755)


def test_read_dataset_reports_inaccessible_split(root):
    with expect_permission_error(root / "test"):
        read_dataset(root, Reading())


def test_read_dataset_reports_inaccessible_link(root):
    (root / "train" / "linked").symlink_to(root / "test" / "red")
    with expect_permission_error(root / "test"):
        read_dataset(root / "train", Reading())


@pytest.mark.parametrize("read", [load, load_recipe, lambda path: read_dataset(path, Reading())])
def test_inaccessible_path_is_not_reported_as_missing(root, read):
    with pytest.raises(PartnetError):  # Runs the lazy imports, which the other user may not be able to read.
        read(root / "missing")
    with expect_permission_error(root / "test"):
        read(root / "test" / "red")
