#!/usr/bin/env python3
"""Runs `moejax generate` from a checkout: scripts/generate.py SOURCE PROMPT.

If this interpreter lacks moejax, the script runs again under scripts/python, which installs it.
It must therefore parse on the old Python of a TPU VM image.
"""

import importlib.util
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    if importlib.util.find_spec("moejax") is None:
        project_python = str(Path(__file__).resolve().with_name("python"))
        os.execv(project_python, [project_python, __file__, *sys.argv[1:]])

    from moejax.cli.main import main

    sys.exit(main(["generate", *sys.argv[1:]]))
