"""Runs on the host: unpacks componentize-py's wheel, and hands it the other arguments."""

import importlib
import sys
import zipfile

with zipfile.ZipFile(sys.argv.pop(1)) as wheel:
    wheel.extractall("tool")
sys.path.insert(0, "tool")
importlib.import_module("componentize_py").script()
