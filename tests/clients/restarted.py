"""A sandbox's network after its daemon was killed. It needs `outside.py` and `with_daemon.py`."""

import json
import os
import signal

from networked import CUT, KEY, REFUSED, TAG, UNKNOWN, Sandbox, call

box = Sandbox(TAG, network={"allow": ["b.test"]}, per_child_netns=True)
credentials = [{"domain": "api.test", "headers": {"Authorization": KEY}, "allow_plain_http": True}]
granted = box.allow("a.test", credentials=credentials)
box.expect("kept = dial('a.test'); echo(kept)", True)

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.kill(os.getppid(), signal.SIGUSR1)
signal.sigwait([signal.SIGUSR1])

assert call("GET", box.path) == granted
box.expect("echo(kept)", *CUT)
box.expect("echo(dial('a.test')), dial('b.test'), dial('203.0.113.20')", (True, UNKNOWN, REFUSED))
described = json.loads(box.python("ask(dial('api.test', 80), 'api.test')"))
assert described["headers"]["authorization"] == KEY
call("DELETE", box.path)
assert not os.path.exists(f"/run/netns/{granted['netns']}")
