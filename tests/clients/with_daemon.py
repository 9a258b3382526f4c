"""Runs a command beside a new daemon, whose address it gets in WARMFORK_URL.

At a SIGUSR1 the daemon is killed and another started, and then the command gets a SIGUSR1.
If the command fails, the console of each sandbox that stopped is shown.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import urllib.request


def serve(address):
    global daemon
    arguments = [os.environ["WARMFORK_BIN"], "serve", "--bind", address]
    daemon = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
    url = next(line for line in daemon.stderr if "listening on " in line).split()[-1]
    threading.Thread(target=sys.stderr.writelines, args=[daemon.stderr], daemon=True).start()
    return url


def restart(*_):
    daemon.kill()
    daemon.wait()
    serve(url.removeprefix("http://"))
    command.send_signal(signal.SIGUSR1)


signal.signal(signal.SIGUSR1, restart)
try:
    url = serve("127.0.0.1:0")
    command = subprocess.Popen(sys.argv[1:], env={**os.environ, "WARMFORK_URL": url})
    status = command.wait()
    if status:
        with urllib.request.urlopen(f"{url}/v1/events") as events:
            for event in filter(lambda it: "console" in it, map(json.loads, events)):
                print(event["subject"], event["reason"], event["console"], file=sys.stderr)
finally:
    daemon.send_signal(signal.SIGINT)
    daemon.wait()
sys.exit(status)
