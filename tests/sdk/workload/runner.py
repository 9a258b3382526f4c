"""A machine's data folder, for workloads that restart a daemon or move a snapshot."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from . import assert_equal


class Runner:
    """Has a daemon of its own within a `with` block. The default folder is WARMFORK_DATA_DIR."""

    def __init__(self, data_dir: Path | None = None) -> None:
        self.data_dir = data_dir or Path(os.environ["WARMFORK_DATA_DIR"])
        self.url = "http://127.0.0.1:0"
        self._warmfork = [os.environ["WARMFORK_BIN"], "--data-dir", str(self.data_dir)]

    def __enter__(self) -> Runner:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def command(self, *arguments: str) -> None:
        subprocess.run([*self._warmfork, *arguments], stdout=sys.stderr, check=True)

    def restart(self) -> None:
        """On the same address."""
        self._stop()
        self._start()

    def stored_files(self) -> dict[str, tuple[int, int]]:
        """Each one's length, and when it was last written."""
        found = {path.name: path.stat() for path in (self.data_dir / "blobs").iterdir()}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in found.items()}

    def _start(self) -> None:
        serve = [*self._warmfork, "serve", "--bind", self.url.removeprefix("http://")]
        self._daemon = subprocess.Popen(serve, stderr=subprocess.PIPE, text=True)
        log = self._daemon.stderr
        assert log
        for line in log:
            sys.stderr.write(line)
            if "listening on " in line:
                self.url = line.split()[-1]
                threading.Thread(target=sys.stderr.writelines, args=[log], daemon=True).start()
                return
        raise AssertionError(f"the daemon ended with {self._daemon.wait()}")

    def _stop(self) -> None:
        self._daemon.send_signal(signal.SIGINT)
        assert_equal(self._daemon.wait(), 0)
