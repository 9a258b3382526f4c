"""Drives agent-utilities' `FirecrackerSandbox`. Argument: the folder that holds its package."""

import asyncio
import importlib
import sys
import types
from pathlib import Path

# These packages' own start-up code imports a whole agent framework, which the sandbox does not use.
for name in "agent_utilities", "agent_utilities.rlm", "agent_utilities.rlm.sandboxes":
    package = sys.modules[name] = types.ModuleType(name)
    package.__path__ = [str(Path(sys.argv[1], *name.split(".")))]
backend = importlib.import_module("agent_utilities.rlm.sandboxes.firecracker_backend")


async def main():
    sandbox, env = backend.FirecrackerSandbox(), backend.SandboxEnv(vars={})
    assert sandbox.is_available()
    printed = await sandbox.execute("import numpy\nx = numpy.arange(7).sum()\nprint(x * 2)", env)
    assert (printed.stdout, printed.error) == ("42\n", None), printed
    failed = await sandbox.execute("print('so far')\n1 / 0", env)
    assert failed.stdout == "so far\n" and "ZeroDivisionError" in failed.error, failed


asyncio.run(main())
print("all checked")
