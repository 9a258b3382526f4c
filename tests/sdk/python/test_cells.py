from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from support import PATIENCE, TAG
from warmfork import CellException, Client, Image, Sandbox, Table


def test_a_cell_keeps_names_and_gives_its_parts_apart(sandbox: Sandbox) -> None:
    cell = sandbox.cell("import sys\nx = 6\nprint('é')\nprint('!', file=sys.stderr)\nx * 7")
    assert (cell.stdout, cell.stderr, cell.result, cell.ok) == ("é\n", "!\n", "42", True)
    assert (cell.images, cell.tables, cell.html, cell.exception) == ([], [], [], None)
    cell = sandbox.cell("y = x\nraise KeyError(y)")
    assert (cell.exception, cell.ok) == (CellException("KeyError", "6", 2), False)
    assert cell.traceback and "KeyError: 6" in cell.traceback


def test_images_are_bytes(sandbox: Sandbox) -> None:
    cell = sandbox.cell(
        "class Picture:\n    def _repr_png_(self): return bytes(range(256))\n"
        "class Page:\n    def _repr_html_(self): return '<b>é</b>'\n"
        "display(Page())\nPicture()"
    )
    assert (cell.images, cell.html) == ([Image("image/png", bytes(range(256)))], ["<b>é</b>"])


def test_a_frame_is_a_table(sandbox: Sandbox) -> None:
    missing = sandbox.cell("import pandas", timeout_secs=PATIENCE).exception
    if missing and missing.name == "ModuleNotFoundError":
        pytest.skip("the snapshot has no pandas")
    cell = sandbox.cell("pandas.DataFrame({'a_b': [1.5, None]}, index=['x', 'y'])")
    assert cell.tables == [Table(["a_b"], ["x", "y"], [[1.5], [None]], 2)]


def test_an_interrupt_keeps_the_variables(sandbox: Sandbox) -> None:
    code, begun = "kept = 7\nprint(flush=True)\nwhile True: pass", Event()
    with ThreadPoolExecutor() as threads:
        endless = threads.submit(
            sandbox.cell, code, on_stdout=lambda _: begun.set(), timeout_secs=PATIENCE
        )
        assert begun.wait(PATIENCE)
        sandbox.interrupt()
    exception = endless.result().exception
    assert exception and exception.name == "KeyboardInterrupt"
    assert sandbox.cell("kept").result == "7"


def test_callbacks_are_plain_functions_of_either_kind(sandbox: Sandbox) -> None:
    async def join(*parts: str, by: str) -> str:
        return by.join(parts)

    out: list[str] = []
    cell = sandbox.cell(
        "print(await double(2), await join('a', 'é', by='+'))\nsize([0]), glue('a', 'b', by='')",
        callbacks={"double": lambda n: 2 * n, "join": join},
        sync_callbacks={"size": len, "glue": join},
        on_stdout=out.append,
    )
    assert ("".join(out), cell.result) == ("4 a+é\n", "(1, 'ab')")


def test_floats_keep_every_digit(sandbox: Sandbox) -> None:
    floats = [n / 997 / 7 for n in range(200)]
    code = f"echo({floats}) == {floats}"
    assert sandbox.cell(code, sync_callbacks={"echo": lambda it: it}).result == "True"


def test_a_failed_callback_shows_only_its_class(
    sandbox: Sandbox, caplog: pytest.LogCaptureFixture
) -> None:
    def fail() -> None:
        raise PermissionError("the password is swordfish")

    functions = {"fail": fail, "odd": lambda: object(), "wide": lambda: 1 << 70}
    kinds = {"fail": "PermissionError", "odd": "TypeError", "wide": "InvalidRequest"}
    for name, kind in kinds.items():
        cell = sandbox.cell(f"{name}()", sync_callbacks=functions)
        assert cell.error == f"RuntimeError: bridge_error:{kind}"
    assert "swordfish" in caplog.text


def test_a_snippet_runs_with_variables_and_callbacks(client: Client) -> None:
    code = "print(n)\nFINAL_VAR('product', await times(n, 7))"
    times = {"times": lambda a, b: a * b}
    result = client.run(code, vars={"n": 6}, callbacks=times, snapshot_tag=TAG)
    assert (result.stdout, result.answer, result.ok) == ("6\n", 42, True)
    result = client.run("1 / 0", snapshot_tag=TAG)
    assert (result.outcome, result.ok) == ("exception", False)
