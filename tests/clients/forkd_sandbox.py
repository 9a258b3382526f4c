"""PyPI forkd's `Sandbox`, which speaks the agent's TCP protocol, at the address given."""

import sys

from forkd import Sandbox

sandbox = Sandbox(spawn=False, target=sys.argv[1])
ran = sandbox.commands.run("echo out; echo err >&2; exit 3")
assert (ran.stdout, ran.stderr, ran.exit_code) == ("out\n", "err\n", 3)
assert "nonesuch" in sandbox.commands.run(["nonesuch"]).stderr
assert sandbox.eval("numpy.zeros(2).tolist()") == "[0.0, 0.0]"
assert sandbox.ping()["pong"]
try:
    sandbox.eval("1 / 0")
except RuntimeError as error:
    assert "ZeroDivisionError" in str(error)
    print("all checked")
