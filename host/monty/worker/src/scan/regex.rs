//! Monty's regular expressions are Rust's. Only literal ones that mean the same there are run.

use fancy_regex::Regex;
use ruff_python_ast::{Expr, ExprCall};

use super::known::has;

/// `$` does not match before a last newline in Rust. The rest are operators in only one of the two.
const DIFFERENT_SYNTAX: [&str; 12] =
    ["$", r"\<", r"\>", r"\Z", r"\p", r"\h", "&&", "--", "~~", "[[", "[:", "{,"];

/// For a call of `re.function`. `splits_compiled` is whether any object's `split` is called.
pub fn has_same_pattern(call: &ExprCall, function: &str, splits_compiled: bool) -> bool {
    if function == "escape" {
        return true;
    }
    let Some(pattern) = literal(call.arguments.find_argument_value("pattern", 0)) else {
        return false;
    };
    if DIFFERENT_SYNTAX.iter().any(|syntax| pattern.contains(syntax)) {
        return false;
    }
    let Ok(regex) = Regex::new(pattern) else { return false };
    // Rust skips an empty match right after another match, and Monty's `split` drops groups.
    let skips_matches =
        !has("fullmatch match search", function) && regex.is_match("").unwrap_or(true);
    let splits = function == "split" || function == "compile" && splits_compiled;
    !(skips_matches || splits && regex.captures_len() > 1)
}

/// Monty takes no function as a replacement, and knows no escapes in one but those of groups.
pub fn has_same_replacement(call: &ExprCall, position: usize) -> bool {
    let is_group = |rest: &str| match rest.as_bytes() {
        // It would take what follows the digit for more of the group's name.
        [b'1'..=b'9', next, ..] => !next.is_ascii_alphanumeric() && *next != b'_',
        [b'1'..=b'9'] | [b'g', ..] => true,
        _ => false,
    };
    literal(call.arguments.find_argument_value("repl", position))
        .is_some_and(|text| text.split('\\').skip(1).all(is_group))
}

fn literal(argument: Option<&Expr>) -> Option<&str> {
    Some(argument?.as_string_literal_expr()?.value.to_str())
}
