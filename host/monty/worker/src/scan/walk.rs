//! The one pass over the tree.

use std::collections::HashSet;

use ruff_python_ast::visitor::{self, Visitor};
use ruff_python_ast::{
    Alias, Comprehension, ExceptHandler, Expr, ExprCall, ExprName, InterpolatedStringElement,
    Number, Operator, Parameter, Stmt,
};
use ruff_text_size::{Ranged, TextRange};

use super::known::{self, has};
use super::uses::Uses;
use super::{Findings, Gap, LAZY, iterators};

const MAX_DEPTH: usize = 100;

#[derive(Default)]
pub struct Walk<'a> {
    found: Findings<'a>,
    gap: Option<Gap>,
    depth: usize,
    /// Whether the function being walked is async, if there is one.
    function: Option<bool>,
    drained: HashSet<TextRange>,
    list_names: HashSet<&'a str>,
    /// Together they may be `%` formatting.
    modulo: Option<&'a Expr>,
    has_percent_in_text: bool,
    uses: Uses<'a>,
}

impl<'a> Walk<'a> {
    pub fn new(given: HashSet<&'a str>) -> Self {
        Self { uses: Uses { bound: given, ..Uses::default() }, ..Self::default() }
    }

    pub fn over(mut self, body: &'a [Stmt]) -> Result<Findings<'a>, Gap> {
        self.visit_body(body);
        if let Some(modulo) = self.modulo.filter(|_| self.has_percent_in_text) {
            self.lacks("`%` formatting", modulo);
        }
        if let Some(gap) = self.gap.take() {
            return Err(gap);
        }
        if let Some(Stmt::Expr(last)) = body.last() {
            self.uses.order_shown.push(&last.value);
        }
        self.uses.check(&self.found)?;
        self.found.unbound = &self.found.names - &self.uses.bound;
        Ok(self.found)
    }

    fn lacks(&mut self, feature: impl Into<String>, node: &impl Ranged) {
        self.gap.get_or_insert_with(|| Gap::new(feature, node));
    }

    fn descend(&mut self, node: &impl Ranged, walk: impl FnOnce(&mut Self)) {
        if self.depth == MAX_DEPTH {
            self.lacks(format!("the depth for code nested over {MAX_DEPTH} levels"), node);
        }
        if self.gap.is_none() {
            self.depth += 1;
            walk(self);
            self.depth -= 1;
        }
    }

    fn bind(&mut self, alias: &'a Alias) -> &'a str {
        let name = alias.asname.as_ref().unwrap_or(&alias.name).as_str();
        self.uses.bound.insert(name);
        name
    }

    fn iterate(&mut self, iterable: &'a Expr) {
        self.drained.insert(iterable.range());
        self.uses.order_shown.push(iterable);
    }

    fn stop_early(&mut self, iterable: &'a Expr) {
        self.drained.insert(iterable.range());
        self.uses.interleaved.push(iterable.range());
        self.found.short_circuits.push(iterable.range());
    }

    fn note_statement(&mut self, stmt: &'a Stmt) {
        match stmt {
            Stmt::ClassDef(_) => self.lacks("classes", stmt),
            Stmt::With(_) => self.lacks("context managers", stmt),
            Stmt::Return(_) if self.function.is_none() => self.lacks("a top-level `return`", stmt),
            Stmt::Import(import) => {
                for alias in &import.names {
                    if known::members_of(&alias.name).is_none() {
                        self.lacks(format!("the module `{}`", alias.name), stmt);
                    }
                    let name = self.bind(alias);
                    self.uses.modules.insert(name, alias.name.as_str());
                }
            }
            Stmt::ImportFrom(import) => {
                let module = import.module.as_ref().map_or("", |module| module.as_str());
                for alias in &import.names {
                    // Patterns are checked only where they are given to `re.something`.
                    if module == "re" || !has(known::members_of(module).unwrap_or(""), &alias.name)
                    {
                        self.lacks(format!("`{module}.{}`", alias.name), stmt);
                    }
                    self.bind(alias);
                }
            }
            Stmt::For(each) if iterators::runs_code(&each.iter) => self.stop_early(&each.iter),
            Stmt::For(each) => {
                self.iterate(&each.iter);
                let copied = iterators::names_copied_by(&each.iter);
                self.uses.copied.extend(copied.into_iter().map(|name| (name, stmt.range())));
            }
            Stmt::AugAssign(update) => {
                let is_list = |name: &ExprName| self.list_names.contains(name.id.as_str());
                let makes_a_copy = match update.op {
                    Operator::BitAnd | Operator::BitOr | Operator::BitXor => true,
                    Operator::Sub => iterators::is_set(&update.value, &self.uses.set_names),
                    Operator::Mult => update.target.as_name_expr().is_some_and(is_list),
                    _ => false,
                };
                self.note_arithmetic(update.op, &update.value);
                if makes_a_copy {
                    self.lacks(format!("`{}=` in place", update.op.as_str()), stmt);
                }
            }
            Stmt::Assign(assign) => {
                assign
                    .targets
                    .iter()
                    .for_each(|target| self.note_assignment(target, &assign.value));
            }
            Stmt::AnnAssign(assign) => {
                assign.value.iter().for_each(|value| self.note_assignment(&assign.target, value));
            }
            Stmt::Raise(raise) => {
                let class =
                    raise.exc.as_deref().map(|it| it.as_call_expr().map_or(it, |it| &it.func));
                if let Some(Expr::Name(class)) = class {
                    self.found.raises.push((class.id.as_str(), stmt.range()));
                }
            }
            _ => {}
        }
    }

    fn note_assignment(&mut self, target: &'a Expr, value: &'a Expr) {
        match target {
            Expr::Tuple(_) | Expr::List(_) => self.iterate(value),
            Expr::Name(name) if value.is_list_expr() || value.is_list_comp_expr() => {
                self.list_names.insert(name.id.as_str());
            }
            Expr::Name(name) if iterators::is_set(value, &self.uses.set_names) => {
                self.uses.set_names.insert(name.id.as_str());
            }
            _ => {}
        }
    }

    fn note_expression(&mut self, expr: &'a Expr) {
        if iterators::is_eager(expr) {
            self.found.has_eager_iterators = true;
            if !self.drained.contains(&expr.range()) {
                self.lacks(LAZY, expr);
            }
        }
        match expr {
            Expr::Name(name) => {
                self.found.names.insert(name.id.as_str());
                if name.ctx.is_load() {
                    self.uses.loads.push(name);
                } else {
                    self.uses.bound.insert(name.id.as_str());
                }
            }
            Expr::Attribute(attribute) => self.uses.attributes.push(attribute),
            Expr::Call(call) => self.note_call(call),
            Expr::Subscript(item) if item.ctx.is_store() && item.slice.is_slice_expr() => {
                self.lacks("assignment to a slice", expr);
            }
            Expr::Subscript(item) if item.ctx.is_store() => self.uses.changed.push(&item.value),
            Expr::BinOp(operation) => {
                self.note_arithmetic(operation.op, &operation.left);
                self.note_arithmetic(operation.op, &operation.right);
                let has_number = operation.left.is_number_literal_expr()
                    || operation.right.is_number_literal_expr();
                match operation.op {
                    Operator::BitOr
                        if !has_number
                            && !iterators::is_set(&operation.left, &self.uses.set_names) =>
                    {
                        self.lacks("`|` of dicts", expr)
                    }
                    Operator::Mod => self.modulo = Some(expr),
                    _ => {}
                }
                if operation.op == Operator::Pow && is_fraction(&operation.right) {
                    self.found.roots.push(expr.range());
                }
            }
            Expr::Compare(compare) if iterators::orders_sets(compare, &self.uses.set_names) => {
                self.lacks("comparison of sets", expr);
            }
            Expr::Starred(starred) => self.iterate(&starred.value),
            Expr::Await(_) => match self.function {
                None => self.found.top_level_waits.push(expr.range()),
                Some(false) => self.lacks("`await` outside an async function", expr),
                Some(true) => {}
            },
            // The parser puts this character in place of a lone surrogate.
            Expr::StringLiteral(text) if text.value.to_str().contains('\u{fffd}') => {
                self.lacks("lone surrogates", expr);
            }
            Expr::StringLiteral(text) => {
                self.has_percent_in_text |= text.value.to_str().contains('%')
            }
            _ => {}
        }
    }

    fn note_arithmetic(&mut self, operator: Operator, operand: &Expr) {
        match operator {
            Operator::FloorDiv if is_fraction(operand) => {
                self.lacks("exact floor division of floats", operand)
            }
            Operator::Add | Operator::Sub if operand.is_compare_expr() => {
                self.lacks("arithmetic on booleans", operand)
            }
            _ => {}
        }
    }

    fn note_call(&mut self, call: &'a ExprCall) {
        self.uses.calls.push(call);
        self.uses.called.insert(call.func.range());
        let (function, arguments) = (last_name(&call.func), &call.arguments.args);
        for argument in arguments.iter() {
            if iterators::short_circuits(call) && iterators::runs_code(argument) {
                self.stop_early(argument);
            } else if iterators::short_circuits(call) || iterators::drains_arguments(call) {
                self.drained.insert(argument.range());
            }
        }
        if let Expr::Attribute(method) = &*call.func
            && has(known::MUTATING_METHODS, function)
        {
            self.uses.changed.push(&method.value);
        }
        if iterators::shows_order(call) {
            self.uses.order_shown.extend(arguments.iter());
        }
        match (function, &*call.func) {
            ("pop", Expr::Attribute(method)) => self.uses.order_shown.push(&method.value),
            ("run", _) if self.function.is_none() => self.found.top_level_waits.push(call.range()),
            ("type", _) if arguments.len() > 1 => self.lacks("classes", call),
            _ => {}
        }
        for name in call.arguments.keywords.iter().filter_map(|keyword| keyword.arg.as_ref()) {
            if has(known::missing_keywords_of(function), name) {
                self.lacks(format!("`{function}({name}=...)`"), call);
            }
        }
    }
}

impl<'a> Visitor<'a> for Walk<'a> {
    fn visit_stmt(&mut self, stmt: &'a Stmt) {
        let outer = self.function;
        if let Stmt::FunctionDef(function) = stmt {
            self.uses.bound.insert(function.name.as_str());
            self.function = Some(function.is_async);
        }
        self.note_statement(stmt);
        self.descend(stmt, |walk| visitor::walk_stmt(walk, stmt));
        self.function = outer;
    }

    fn visit_expr(&mut self, expr: &'a Expr) {
        self.note_expression(expr);
        self.descend(expr, |walk| visitor::walk_expr(walk, expr));
    }

    fn visit_comprehension(&mut self, comprehension: &'a Comprehension) {
        self.iterate(&comprehension.iter);
        visitor::walk_comprehension(self, comprehension);
    }

    fn visit_parameter(&mut self, parameter: &'a Parameter) {
        self.uses.bound.insert(parameter.name.as_str());
        visitor::walk_parameter(self, parameter);
    }

    fn visit_except_handler(&mut self, handler: &'a ExceptHandler) {
        let ExceptHandler::ExceptHandler(inner) = handler;
        self.found.handlers.push(inner);
        visitor::walk_except_handler(self, handler);
    }

    fn visit_interpolated_string_element(&mut self, element: &'a InterpolatedStringElement) {
        let InterpolatedStringElement::Interpolation(field) = element else { return };
        self.uses.order_shown.push(&field.expression);
        let wrapped = |found: &Findings| found.roots.len() + found.top_level_waits.len();
        let before = wrapped(&self.found);
        visitor::walk_interpolated_string_element(self, element);
        // `{x ** 0.5 = }` would show what is put around the expression.
        if field.debug_text.is_some() && wrapped(&self.found) > before {
            self.lacks("`=` after this expression", element);
        }
    }
}

fn is_fraction(operand: &Expr) -> bool {
    match operand {
        Expr::NumberLiteral(number) => matches!(number.value, Number::Float(_)),
        other => other.as_bin_op_expr().is_some_and(|it| it.op == Operator::Div),
    }
}

fn last_name(function: &Expr) -> &str {
    match function {
        Expr::Name(name) => &name.id,
        Expr::Attribute(method) => &method.attr,
        _ => "",
    }
}
