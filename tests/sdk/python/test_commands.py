from __future__ import annotations

import os
import signal

import pytest
from support import ODD_TEXTS, PATIENCE, SCALE
from warmfork import Conflict, InvalidRequest, NotFound, Process, Sandbox, SandboxLost

# The halves of one character, which cannot come in one piece: the second waits for a file.
SPLIT_CHARACTER = r"printf 'a\346\227'; until [ -e /tmp/go ]; do sleep 0.05; done; printf '\245'"


def text_of(process: Process, offset: int = 0) -> str:
    return "".join(piece.text for piece in process.output(offset))


def test_text_has_a_shell_and_a_list_has_none(sandbox: Sandbox) -> None:
    result = sandbox.exec("echo $((6 * 7)); echo no >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code, result.ok) == ("42\n", "no\n", 3, False)
    result = sandbox.exec(["printf", "%s|", *ODD_TEXTS])
    assert (result.stdout, result.ok) == ("|".join(ODD_TEXTS) + "|", True)


def test_a_command_has_its_settings(sandbox: Sandbox) -> None:
    env = {"ODD": "".join(ODD_TEXTS)}
    script = 'pwd; id -un; printf %s "$ODD"; cat'
    result = sandbox.exec(script, user="root", workdir="/usr", env=env, stdin="é")
    assert result.stdout == f"/usr\nroot\n{env['ODD']}é"
    assert sandbox.exec("od -An -tx1", stdin=b"\0\xff").stdout.split() == ["00", "ff"]


def test_what_the_code_did_is_a_result(sandbox: Sandbox) -> None:
    slow = sandbox.exec("echo begun; sleep 600", timeout_secs=SCALE)
    assert (slow.outcome, slow.stdout, slow.ok) == ("timeout", "begun\n", False)
    loud = sandbox.exec("seq 1000", max_output_bytes=4)
    assert (loud.stdout, loud.truncated) == ("1\n2\n", True)
    assert sandbox.exec(["no-such-program"]).outcome == "not_started"
    assert sandbox.exec("kill -KILL $$").exit_code == -9


def test_output_streams_in_whole_characters(sandbox: Sandbox, direct: Sandbox) -> None:
    out: list[str] = []
    errors: list[str] = []

    def on_stdout(text: str) -> None:
        out.append(text)
        direct.files.write("/tmp/go", "")

    async def on_stderr(text: str) -> None:
        errors.append(text)

    script = SPLIT_CHARACTER + r"; printf 'b\346' >&2"
    result = sandbox.exec(script, on_stdout=on_stdout, on_stderr=on_stderr, timeout_secs=PATIENCE)
    assert (out, "".join(errors)) == (["a", "日"], "b\ufffd")
    assert (result.stdout, result.stderr, result.ok) == ("a日", "b\ufffd", True)


def test_a_lost_sandbox_is_an_error(sandbox: Sandbox) -> None:
    pid = sandbox.info.pid
    assert pid
    with pytest.raises(SandboxLost):
        sandbox.exec("echo; sleep 600", on_stdout=lambda _: os.kill(pid, signal.SIGKILL))
    assert sandbox.refresh().status == "lost"


def test_a_process_is_found_again_and_replayed(sandbox: Sandbox) -> None:
    started = sandbox.spawn(["sh", "-c", 'printf "$0"; cat; exit 4', "ab"], stdin=True)
    assert started.wait(0).status == "running"
    started.write("日本")
    started.write(b"!", close=True)
    found = sandbox.process(started.id)
    assert (found.wait().exit_code, found.info.outcome) == (4, "exited")
    assert (text_of(found), text_of(found, offset=5)) == ("ab日本!", "本!")
    with pytest.raises(Conflict) as closed:
        found.write("more")
    assert closed.value.code == "input_closed"

    assert [process.id for process in sandbox.processes()] == [started.id]
    found.delete()
    with pytest.raises(NotFound):
        sandbox.process(started.id)


def test_a_process_is_followed_in_whole_characters(sandbox: Sandbox) -> None:
    process = sandbox.spawn(SPLIT_CHARACTER)
    pieces = process.output()
    first = next(pieces)
    assert [piece.data for piece in process.output(follow=False)] == [b"a\xe6\x97"]
    sandbox.files.write("/tmp/go", "")
    seen = [(piece.offset, piece.text) for piece in (first, *pieces)]
    assert (seen, process.info.exit_code) == ([(0, "a"), (3, "日")], 0)


@pytest.mark.parametrize("name, number", [("TERM", 15), (signal.SIGKILL, 9)])
def test_a_signal_ends_a_process(sandbox: Sandbox, name: str | int, number: int) -> None:
    process = sandbox.spawn(["sleep", "600"])
    process.signal(name)
    assert (process.wait().outcome, process.info.exit_code) == ("signaled", -number)


def test_a_terminal_is_resized(sandbox: Sandbox) -> None:
    process = sandbox.spawn("stty size; read line; stty size", pty=(24, 80))
    assert process.info.pty and next(process.output()).text.startswith("24 80")
    process.resize(50, 132)
    process.write("\n")
    assert text_of(process).split() == ["24", "80", "50", "132"]


def test_a_missing_program_is_refused(sandbox: Sandbox) -> None:
    with pytest.raises(InvalidRequest) as refusal:
        sandbox.spawn(["no-such-program"])
    assert refusal.value.code == "not_started"
