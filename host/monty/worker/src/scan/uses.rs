//! What can be judged only when every name that the snippet binds is known.

use std::collections::{HashMap, HashSet};

use ruff_python_ast::{Expr, ExprAttribute, ExprCall, ExprName};
use ruff_text_size::{Ranged, TextRange};

use super::known::{self, has};
use super::{Findings, Gap, LAZY, iterators, regex};

#[derive(Default)]
pub struct Uses<'a> {
    pub bound: HashSet<&'a str>,
    pub modules: HashMap<&'a str, &'a str>,
    pub set_names: HashSet<&'a str>,
    pub loads: Vec<&'a ExprName>,
    pub attributes: Vec<&'a ExprAttribute>,
    pub calls: Vec<&'a ExprCall>,
    pub called: HashSet<TextRange>,
    /// Iterators whose items CPython makes only as they are needed, and may never make.
    pub interleaved: Vec<TextRange>,
    /// Each sequence that Monty copies for a loop, with the loop.
    pub copied: Vec<(&'a str, TextRange)>,
    pub changed: Vec<&'a Expr>,
    pub order_shown: Vec<&'a Expr>,
}

impl Uses<'_> {
    pub fn check(&self, found: &Findings) -> Result<(), Gap> {
        self.check_names()?;
        self.attributes.iter().try_for_each(|attribute| self.check_attribute(attribute))?;
        self.check_patterns()?;
        self.check_copies()?;
        self.check_iterators(found)
    }

    fn check_names(&self) -> Result<(), Gap> {
        let is_missing = |name: &str| {
            !self.bound.contains(name)
                && !has(known::BUILTINS, name)
                && known::is_known_to_cpython(name)
        };
        match self.loads.iter().find(|name| is_missing(&name.id)) {
            Some(name) => Err(Gap::new(format!("`{}`", name.id), name)),
            None => Ok(()),
        }
    }

    fn check_attribute(&self, attribute: &ExprAttribute) -> Result<(), Gap> {
        let name = attribute.attr.as_str();
        let owner = attribute.value.as_name_expr().map_or("", |owner| owner.id.as_str());
        let is_called = self.called.contains(&attribute.range());
        let is_there = match self.modules.get(owner).copied().and_then(known::members_of) {
            Some(members) => has(members, name),
            None if has(known::TYPES, owner) && !self.bound.contains(owner) => {
                is_called && matches!((owner, name), ("dict", "fromkeys") | ("bytes", "fromhex"))
            }
            None if name == "__name__" => attribute.value.is_call_expr(),
            None => has(if is_called { known::METHODS } else { known::FIELDS }, name),
        };
        if is_there && attribute.ctx.is_load() {
            return Ok(());
        }
        Err(Gap::new(format!("this use of `{owner}.{name}`"), attribute))
    }

    fn check_patterns(&self) -> Result<(), Gap> {
        if !self.modules.values().any(|module| *module == "re") {
            return Ok(());
        }
        let is_of_re = |method: &ExprAttribute| {
            method.value.as_name_expr().and_then(|it| self.modules.get(it.id.as_str()))
                == Some(&"re")
        };
        let splits = self.attributes.iter().any(|it| it.attr.as_str() == "split" && !is_of_re(it));
        for call in &self.calls {
            let Expr::Attribute(method) = &*call.func else { continue };
            let (name, is_of_re) = (method.attr.as_str(), is_of_re(method));
            if is_of_re && !regex::has_same_pattern(call, name, splits)
                || name == "sub" && !regex::has_same_replacement(call, is_of_re.into())
            {
                return Err(Gap::new("CPython's reading of this regular expression", *call));
            }
        }
        Ok(())
    }

    fn check_copies(&self) -> Result<(), Gap> {
        let is_copied = |name: &&ExprName| {
            self.copied
                .iter()
                .any(|(copied, each)| name.id == *copied && each.contains(name.start()))
        };
        let changed = self.changed.iter().filter_map(|it| it.as_name_expr()).find(is_copied);
        changed.map_or(Ok(()), |name| Err(Gap::new(LAZY, name)))
    }

    fn check_iterators(&self, found: &Findings) -> Result<(), Gap> {
        if let Some(set) = self.order_shown.iter().find(|it| iterators::is_set(it, &self.set_names))
        {
            return Err(Gap::new("CPython's order of a set", set));
        }
        if self.interleaved.is_empty() {
            return Ok(());
        }
        let has_effects = |call: &&&ExprCall| match &*call.func {
            Expr::Name(name) => has("next print", &name.id) || !has(known::BUILTINS, &name.id),
            Expr::Attribute(method) => has(known::MUTATING_METHODS, &method.attr),
            _ => true,
        };
        let effects: Vec<_> = self.calls.iter().filter(has_effects).map(Ranged::range).collect();
        // A handler could catch an error from an item that CPython would not have made.
        let may_be_seen = |range: &&TextRange| {
            !found.handlers.is_empty() || effects.iter().any(|call| range.contains_range(*call))
        };
        self.interleaved.iter().find(may_be_seen).map_or(Ok(()), |range| Err(Gap::new(LAZY, range)))
    }
}
