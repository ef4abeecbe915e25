"""The README's commands set up their own environment, or leave none. Interpreters are fakes."""

import shutil
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

# It creates an environment that holds copies of itself, and logs every other command.
FAKE_PYTHON = """#!/bin/sh
case "$1 ${2:-}" in
    "-c "*) exit %(version_status)d ;;
    "-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" && cp "$0" "$3/bin/pip" ;;
    "-m pip") echo "$*" >> "$HOME/pip.log"; exit "${PIP_STATUS:-0}" ;;
    *) echo "ran $*" ;;
esac
"""
FAKE_UV = """#!/bin/sh
echo "$*" > "$HOME/uv.log"
for directory; do :; done
"$HOME/fetched-python" -m venv "$directory"
"""


def write_executable(path, content):
    path.write_text(content)
    path.chmod(0o755)


def write_fake_python(path, *, is_supported):
    write_executable(path, FAKE_PYTHON % {"version_status": int(not is_supported)})


@pytest.fixture
def clone(tmp_path):
    directory = tmp_path / "a clone"
    shutil.copytree(ROOT / "scripts", directory / "scripts")
    for name in ("pyproject.toml", ".python-version"):
        shutil.copy(ROOT / name, directory)
    return directory


@pytest.fixture
def bin_directory(tmp_path):
    """The whole PATH, which has the shell utilities that the script needs, and no Python."""
    directory = tmp_path / "bin"
    directory.mkdir()
    for name in ("cat", "cmp", "cp", "dirname", "mkdir", "rm", "touch"):
        (directory / name).symlink_to(shutil.which(name))
    return directory


@pytest.fixture
def run_command(clone, bin_directory, tmp_path):
    def run_in_clone(*command, **variables):
        environment = {"PATH": str(bin_directory), "HOME": str(tmp_path), **variables}
        return subprocess.run(command, cwd=clone, env=environment, capture_output=True, text=True)

    return run_in_clone


def test_generate_installs_once_and_reruns_itself(run_command, bin_directory, tmp_path):
    write_fake_python(bin_directory / "python3", is_supported=True)
    for _ in range(2):
        # -S hides site-packages, so this interpreter lacks moejax.
        result = run_command(sys.executable, "-S", "scripts/generate.py", "model", "A prompt")
        assert result.stdout.endswith("scripts/generate.py model A prompt\n")
    assert len((tmp_path / "pip.log").read_text().splitlines()) == 1


def test_new_extra_is_installed(run_command, bin_directory, tmp_path):
    write_fake_python(bin_directory / "python3", is_supported=True)
    run_command("scripts/python", "program.py")
    run_command("scripts/python", "program.py", MOEJAX_EXTRAS="tpu")
    first_install, second_install = (tmp_path / "pip.log").read_text().splitlines()
    assert first_install.endswith("serve]")
    assert second_install.endswith("serve,tpu]")


def test_old_python_without_uv_names_remedy(run_command, bin_directory, clone):
    write_fake_python(bin_directory / "python3", is_supported=False)
    result = run_command("scripts/python", "program.py")
    assert result.returncode == 1
    assert "python3 -m pip install --user uv" in result.stderr.splitlines()[-1]
    assert not (clone / ".venv").exists()


def test_old_python_with_uv_fetches_required_version(run_command, bin_directory, tmp_path):
    write_fake_python(bin_directory / "python3", is_supported=False)
    write_fake_python(tmp_path / "fetched-python", is_supported=True)
    write_executable(bin_directory / "uv", FAKE_UV)
    assert run_command("scripts/python", "program.py").stdout == "ran program.py\n"
    required_version = (ROOT / ".python-version").read_text().strip()
    assert f"--python {required_version} " in (tmp_path / "uv.log").read_text()


def test_failed_install_leaves_no_environment(run_command, bin_directory, clone):
    write_fake_python(bin_directory / "python3", is_supported=True)
    assert run_command("scripts/python", "program.py", PIP_STATUS="1").returncode == 1
    assert not (clone / ".venv").exists()


def test_existing_environment_with_old_python_is_kept(run_command, clone):
    (clone / ".venv/bin").mkdir(parents=True)
    for name in ("python", "pip"):
        write_fake_python(clone / ".venv/bin" / name, is_supported=False)
    result = run_command("scripts/python", "program.py")
    assert result.returncode == 1
    assert "delete it" in result.stderr
    assert (clone / ".venv/bin/python").exists()
