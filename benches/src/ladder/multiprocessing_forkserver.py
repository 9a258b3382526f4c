"""For each line of input, times one run of the first argument in a child of Python's forkserver.

The time ends when the answer is here. The child is joined after that, and so not counted.
"""

import multiprocessing
import sys
import time

CAPTURE = """
import contextlib, io
with contextlib.redirect_stdout(io.StringIO()) as printed:
    exec(code)
answers.send(printed.getvalue())
"""

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["numpy", "pandas"])
for _ in sys.stdin:
    started = time.perf_counter()
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=exec, args=(CAPTURE, {"code": sys.argv[1], "answers": sender}))
    child.start()
    answer = receiver.recv()
    elapsed = time.perf_counter() - started
    child.join()
    print(elapsed * 1000, answer, end="", flush=True)
