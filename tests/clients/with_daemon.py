"""Runs a command beside a new daemon, whose address it gets in WARMFORK_URL."""

import os
import subprocess
import sys
import threading

serve = [os.environ["WARMFORK_BIN"], "serve", "--bind", "127.0.0.1:0"]
daemon = subprocess.Popen(serve, stderr=subprocess.PIPE, text=True)
try:
    url = next(line for line in daemon.stderr if "listening on " in line).split()[-1]
    threading.Thread(target=sys.stderr.writelines, args=[daemon.stderr], daemon=True).start()
    status = subprocess.call(sys.argv[1:], env={**os.environ, "WARMFORK_URL": url})
finally:
    daemon.terminate()
    daemon.wait()
sys.exit(status)
