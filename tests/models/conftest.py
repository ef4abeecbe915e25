import shutil

import pytest

from tests.support.family_cases import FAMILIES_DIRECTORY


@pytest.fixture
def copy_checkpoint(tmp_path):
    """Returns a function that makes a copy of a family's checkpoint, which a test may modify."""
    return lambda name: shutil.copytree(FAMILIES_DIRECTORY / name, tmp_path / name)
