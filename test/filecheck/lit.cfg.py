# ruff: noqa: F821
"""Run these with `lit test/filecheck`, or through pytest."""

import os
import sysconfig
import tempfile

import lit.formats

config.name = "tolk-mlir"
config.test_format = lit.formats.ShTest(preamble_commands=["cd %S"])
config.suffixes = [".mlir"]
config.excludes = ["Inputs"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = lit_config.params.get("output") or tempfile.mkdtemp(prefix="tolk-lit-")
config.environment["PATH"] = sysconfig.get_path("scripts") + os.pathsep + config.environment["PATH"]
config.environment["CACHELEVEL"] = "0"
config.environment["SPEC"] = "2"
config.environment["OPENBLAS_NUM_THREADS"] = "1"
