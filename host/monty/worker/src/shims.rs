//! Python that goes before a snippet, where the snippet needs it.

pub const CALL_SYNC: &str = "_warmfork_sync";
/// Its future gives whether the call went well, and the result or the error's text.
pub const CALL_ASYNC: &str = "_warmfork_async";
/// Ends the run if the exception that it is given may come from a gap in Monty.
pub const CHECK_CAUGHT: &str = "_warmfork_check";
/// Takes the line of a top-level wait, which a gathered task's traceback leaves out.
pub const NOTE_WAIT: &str = "_warmfork_wait";
/// These are given under names with the reserved prefix, which a snippet cannot rebind.
pub const BUILTINS: [&str; 5] = ["isinstance", "repr", "round", "sum", "type"];

/// Plain errors skip the check, which Monty cannot make within a `key=` function and the like.
pub const GUARD: &str = "\
def _warmfork_guard(error, is_named):
    text = f'{error}'
    if _warmfork_isinstance(error, ValueError):
        if text.isascii() and '_' not in text and 'pow()' not in text: return
    elif _warmfork_isinstance(error, KeyError):
        if not is_named or text[1:2].isalpha(): return
    elif _warmfork_isinstance(error, (IndexError, ZeroDivisionError)): return
    _warmfork_check(error)
";

/// Monty scales before it rounds, and so gets `round(2.675, 2)` wrong. Its formatting is exact.
pub const ROUND: &str = "\
def round(number, ndigits=None):
    if _warmfork_type(number) is _warmfork_type(0.0) and ndigits is not None and 0 < ndigits < 300:
        return _warmfork_type(0.0)(f'{number:.{ndigits}f}')
    return _warmfork_round(number, ndigits)
";

/// Monty cannot add a boolean. It can multiply one.
pub const SUM: &str = "\
def sum(items, /, start=0):
    if _warmfork_type(items).__name__ != 'range':
        items = [1 * item if item is True or item is False else item for item in items]
    return _warmfork_sum(items, start)
";

/// Monty makes NaN of a negative number's root.
pub const REAL: &str = "\
def _warmfork_real(root):
    if root != root: _warmfork_check(NotImplementedError('complex numbers are not supported'))
    return root
";

pub fn sync_stub(name: &str) -> String {
    format!("def {name}(*args, **kwargs): return {CALL_SYNC}('{name}', args, kwargs)\n")
}

/// A true coroutine, so that the callback fires only when it is awaited. It raises by itself,
/// since a future that fails in Monty skips the handlers of a gathered task.
pub fn async_stub(name: &str) -> String {
    format!(
        "\
async def {name}(*args, **kwargs):
    is_ok, result = await {CALL_ASYNC}('{name}', args, kwargs)
    if is_ok: return result
    raise RuntimeError(result)
"
    )
}
