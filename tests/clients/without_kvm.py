"""Drives PyPI's `forkd` on a rung that has no microVM. Argument: a snapshot's tag."""

import sys

from forkd import Controller, ControllerError

controller, tag = Controller(), sys.argv[1]
assert tag in [snapshot["tag"] for snapshot in controller.list_snapshots()]
sandbox = controller.spawn_sandboxes(tag)[0]["id"]
assert controller.ping_sandbox(sandbox)["pong"] is True
assert controller.exec_command(sandbox, ["echo", "hi"])["stdout"] == "hi\n"
assert controller.eval_code(sandbox, "numpy.zeros(2).tolist()")["result"] == "[0.0, 0.0]"
try:
    controller.branch_sandbox(sandbox)
    raise AssertionError("it was not refused")
except ControllerError as error:
    assert (error.status, error.body["needs"]) == (503, "microvm")
controller.kill_sandbox(sandbox)
print("all checked")
