"""Configures lit. Run `lit test/lit`, or `pytest`, which runs each file too."""

# ruff: noqa: F821

import atexit
import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import lit.formats

config.name = "rockgen"
config.test_format = lit.formats.ShTest(execute_external=False)
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = lit_config.params.get("output")
if not config.test_exec_root:
    config.test_exec_root = tempfile.mkdtemp(prefix="rockgen-lit-")
    atexit.register(shutil.rmtree, config.test_exec_root, ignore_errors=True)

config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
config.environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
config.environment["ROCKGEN_CACHE_DIR"] = str(Path(config.test_exec_root, "cache"))
config.substitutions += [(r"\bFileCheck\b", "filecheck"), ("%python", f'"{sys.executable}"')]
