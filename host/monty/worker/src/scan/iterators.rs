//! Where it cannot be seen that Monty makes a list of each iterator, and keeps sets in order.

use std::collections::HashSet;

use ruff_python_ast::{CmpOp, Expr, ExprCall, ExprCompare};

use super::known::has;

const EAGER_FUNCTIONS: &str = "enumerate filter map reversed zip";
const EAGER_METHODS: &str = "finditer";
const DRAINING_FUNCTIONS: &str =
    "Counter bytes deque dict frozenset list max min set sorted sum tuple";
const DRAINING_METHODS: &str = "Counter deque extend fromkeys join update";
const ORDER_SHOWING_FUNCTIONS: &str =
    "deque enumerate filter iter list map print repr str tuple zip";
const ORDER_SHOWING_METHODS: &str = "extend format fromkeys join";
const SET_METHODS: &str = "difference intersection symmetric_difference union";

fn calls(call: &ExprCall, functions: &str, methods: &str) -> bool {
    match &*call.func {
        Expr::Name(name) => has(functions, &name.id),
        Expr::Attribute(method) => has(methods, &method.attr),
        _ => false,
    }
}

/// Whether CPython makes an iterator of it, and Monty a list.
pub fn is_eager(expr: &Expr) -> bool {
    match expr {
        Expr::Call(call) => calls(call, EAGER_FUNCTIONS, EAGER_METHODS),
        other => other.is_generator_expr(),
    }
}

/// Whether making its items runs code, which may print or raise.
pub fn runs_code(expr: &Expr) -> bool {
    match expr {
        Expr::Call(call) if calls(call, "filter map", "") => true,
        Expr::Call(call) => is_eager(expr) && call.arguments.args.iter().any(runs_code),
        other => other.is_generator_expr(),
    }
}

/// The sequences that a loop over `expr` reads at its start in Monty, and as it goes in CPython.
pub fn names_copied_by(expr: &Expr) -> Vec<&str> {
    let Some(call) = expr.as_call_expr().filter(|_| is_eager(expr)) else { return Vec::new() };
    (call.arguments.args.iter())
        .flat_map(|argument| match argument {
            Expr::Name(name) => vec![name.id.as_str()],
            other => names_copied_by(other),
        })
        .collect()
}

/// An eager call counts, since it is itself allowed only where it is drained.
pub fn drains_arguments(call: &ExprCall) -> bool {
    calls(call, DRAINING_FUNCTIONS, DRAINING_METHODS) || calls(call, EAGER_FUNCTIONS, "")
}

pub fn short_circuits(call: &ExprCall) -> bool {
    calls(call, "all any", "")
}

pub fn shows_order(call: &ExprCall) -> bool {
    calls(call, ORDER_SHOWING_FUNCTIONS, ORDER_SHOWING_METHODS)
        // Ties are left in the order of the input.
        || calls(call, "max min sorted", "") && call.arguments.find_keyword("key").is_some()
}

pub fn orders_sets(compare: &ExprCompare, set_names: &HashSet<&str>) -> bool {
    compare.ops.iter().any(|op| matches!(op, CmpOp::Lt | CmpOp::LtE | CmpOp::Gt | CmpOp::GtE))
        && compare.comparators.iter().chain([&*compare.left]).any(|it| is_set(it, set_names))
}

pub fn is_set(expr: &Expr, set_names: &HashSet<&str>) -> bool {
    match expr {
        Expr::Set(_) | Expr::SetComp(_) => true,
        Expr::Name(name) => set_names.contains(name.id.as_str()),
        Expr::Call(call) => calls(call, "frozenset set", SET_METHODS),
        Expr::BinOp(operation) => {
            is_set(&operation.right, set_names) || is_set(&operation.left, set_names)
        }
        _ => false,
    }
}
