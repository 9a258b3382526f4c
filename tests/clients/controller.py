"""Drives PyPI's `forkd`. Arguments: the tags of a small snapshot and of the default one."""

import sys

from forkd import Controller, ControllerError

small, default = sys.argv[1:]
controller = Controller()


def refusal(call):
    try:
        call()
    except ControllerError as error:
        return error.status, error.body["error"]
    raise AssertionError("it was not refused")


assert default in [snapshot["tag"] for snapshot in controller.list_snapshots()]
first, second = (sandbox["id"] for sandbox in controller.spawn_sandboxes(small, n=2))
assert [sandbox["id"] for sandbox in controller.list_sandboxes()] == [first, second]
assert controller.get_sandbox(first)["snapshot_tag"] == small
assert controller.ping_sandbox(first)["pong"] is True

ran = controller.exec_command(first, ["sh", "-c", "echo hi; exit 2"])
assert (ran["stdout"], ran["stderr"], ran["exit_code"]) == ("hi\n", "", 2)
value = controller.eval_code(second, "numpy.zeros(2).tolist()")
assert (value["result"], value["error"], value["exit_code"]) == ("[0.0, 0.0]", None, 0)

branch = controller.branch_sandbox(first)["tag"]
controller.delete_snapshot(branch)
assert refusal(lambda: controller.spawn_sandboxes(branch)) == (404, f"snapshot {branch} not found")
for sandbox in first, second:
    controller.kill_sandbox(sandbox)
assert refusal(lambda: controller.kill_sandbox(first)) == (404, f"sandbox {first} not found")
assert refusal(Controller(token="wrong").list_sandboxes) == (401, "invalid bearer token")
print("all checked")
