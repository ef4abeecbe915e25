"""A wheel in a new environment with no extras, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.support.family_cases import FAMILIES_DIRECTORY
from tests.support.helpers import ROOT
from tests.support.writers import write_letter_tokenizer

pytestmark = pytest.mark.installed
TINY_MODEL = ROOT / "checkpoints/tiny-gpt-oss"


def test_wheel_generates_and_names_missing_extras(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run_program(program, *arguments, expected_status=0):
        command = [tmp_path / "env/bin" / program, *arguments]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == expected_status, result.stderr
        return result

    def get_error_line(program, *arguments):
        return run_program(program, *arguments, expected_status=1).stderr.splitlines()[-1]

    venv.create(tmp_path / "env", with_pip=True)
    run_program(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    run_program("pip", "install", *tmp_path.glob("moejax-*.whl"))
    arguments = ["generate", TINY_MODEL, "If the file does not", "--raw", "--max-tokens=1"]
    assert run_program("moejax", *arguments).stdout == " exist\n"

    error_line = get_error_line("moejax", "serve", TINY_MODEL)
    assert error_line.endswith("pip install fastapi starlette uvicorn")
    (tmp_path / "file").write_bytes(b"anything")
    for family, option, packages in [
        ("qwen3-asr", "--audio=file", "av"),
        ("moondream", "--image=file", "pillow pillow-heif"),
    ]:
        directory = shutil.copytree(FAMILIES_DIRECTORY / family, tmp_path / family)
        error_line = get_error_line("moejax", "generate", write_letter_tokenizer(directory), option)
        assert error_line.startswith("moejax: error: ")
        assert error_line.endswith(f"pip install {packages}")
    trace = f"moejax.trace(moejax.load({str(TINY_MODEL)!r}), [[1, 2]])"
    error_line = get_error_line("python", "-c", f"import moejax; moejax.plots.sink_share({trace})")
    assert error_line.endswith("pip install matplotlib")
