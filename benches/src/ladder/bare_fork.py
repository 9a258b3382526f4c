"""For each line of input, runs the first argument in as many bare forks as the second says.

Their output comes first, and then the milliseconds that each took.
"""

import gc
import os
import sys
import time

exec("import numpy, pandas")
gc.freeze()
code, count = sys.argv[1], int(sys.argv[2])
for _ in sys.stdin:
    started = time.perf_counter()
    for _ in range(count):
        pid = os.fork()
        if pid == 0:
            exec(code)
            sys.stdout.flush()
            os._exit(0)
        os.waitpid(pid, 0)
    print((time.perf_counter() - started) * 1000 / count, flush=True)
