"""Runs one end-to-end workload on microVMs, through the Python SDK.

    workloads.py analysis|rollouts|postgres [TAG]

TAG, or else WARMFORK_TEST_TAG, is the snapshot that the workload's module asks for. The daemon at
WARMFORK_URL must be on this host. `analysis` and `postgres` also run WARMFORK_BIN on its
WARMFORK_DATA_DIR. Each step is named on stderr as it begins.
"""

import importlib
import os
import sys
import uuid
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "sdk/python/src"))

from warmfork import Client  # noqa: E402


def main(name: str, tag: str) -> None:
    labels = {"workload": name, "run": uuid.uuid4().hex}
    with Client() as client:
        try:
            importlib.import_module(f"workload.{name}").run(tag, labels)
        finally:
            left = client.delete_sandboxes(labels) + client.delete_snapshots(labels)
    assert not left, f"it left {left}"
    print("all checked")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or sys.argv[1] not in ("analysis", "rollouts", "postgres"):
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2] if len(sys.argv) == 3 else os.environ["WARMFORK_TEST_TAG"])
