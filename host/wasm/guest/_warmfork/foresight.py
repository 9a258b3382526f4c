"""Tells from a snippet's code that it will meet a gap, while it can still be passed on."""

from __future__ import annotations

import opcode
import sys
import types
from typing import Iterable, Iterator

from . import library

IMPORT_NAME, EXTENDED_ARG = opcode.opmap["IMPORT_NAME"], opcode.EXTENDED_ARG

# These are in the library, but cannot be imported or are of no use.
UNUSABLE_MODULES = frozenset(
    """
    _thread bz2 ctypes curses ftplib imaplib lzma multiprocessing poplib pty select selectors
    smtplib socket socketserver ssl subprocess tempfile threading tty turtle webbrowser
    """.split()
)
# These are only signs of a gap. They count if a callback may fire before it is met.
RISKY_MODULES = frozenset(
    """
    concurrent dbm filecmp fileinput getpass glob http importlib mimetypes pathlib pkgutil shelve
    shutil signal sqlite3 tarfile urllib.request xmlrpc zoneinfo
    """.split()
)
RISKY_NAMES = frozenset(
    """
    FileHandler __import__ abspath chdir chmod create_subprocess_exec create_subprocess_shell
    expanduser fork getsize getuid isdir isfile kill listdir makedirs mkdir open open_connection
    pbkdf2_hmac popen realpath run_in_executor scandir scrypt start_server to_thread unlink urlopen
    """.split()
)
# These are also everyday names, so they count only if `os` is imported.
RISKY_OS_NAMES = frozenset("exists pipe remove rename stat system walk".split())


def is_missing(module: str) -> bool:
    if module in UNUSABLE_MODULES:
        return True
    return not (
        module in sys.modules or module in sys.builtin_module_names or library.file_of(module)
    )


def imports(code: types.CodeType) -> Iterator[str]:
    instructions = code.co_code
    operations = instructions[::2]
    at = operations.find(IMPORT_NAME)
    while at >= 0:
        index = instructions[2 * at + 1]
        if operations[at - 1] == EXTENDED_ARG:
            index |= instructions[2 * at - 1] << 8
        yield code.co_names[index]
        at = operations.find(IMPORT_NAME, at + 1)


def predict(codes: list[types.CodeType], callbacks: Iterable[str]) -> str | None:
    names: set[str] = set()
    modules: set[str] = set()
    while codes:
        code = codes.pop()
        names.update(code.co_names)
        for module in filter(None, imports(code)):
            modules.update((module, module.partition(".")[0]))
        codes += [each for each in code.co_consts if type(each) is types.CodeType]
    for module in sorted(modules):
        if "." not in module and is_missing(module):
            return f"the module {module}"
    # As a stand-in for infinity, 2**31 - 1 would give wrong answers and no error.
    if "sys" in modules and "maxsize" in names:
        return "a 64-bit sys.maxsize"
    if names.isdisjoint(callbacks):
        return None
    risky = (modules & RISKY_MODULES) | (names & RISKY_NAMES)
    if "os" in modules:
        risky |= names & RISKY_OS_NAMES
    return f"what {min(risky)} may need" if risky else None
