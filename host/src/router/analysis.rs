//! What a snippet needs of a rung, as far as its syntax shows.

use std::collections::BTreeSet;

use ruff_python_ast::visitor::{Visitor, walk_expr, walk_stmt};
use ruff_python_ast::{Expr, Stmt};
use ruff_python_parser::{ParseErrorType, parse_module};
use ruff_python_stdlib::sys::is_known_standard_library;

use crate::callback::FINAL_VAR;
use crate::{Capabilities, Env, Error};

/// Globals that the rungs with an image give every snippet, each with its module.
const PRELOADED: [(&str, &str); 3] = [("np", "numpy"), ("numpy", "numpy"), ("pandas", "pandas")];
/// The minor version of the `wasm` rung's Python, which has the fewest old modules.
const PYTHON_MINOR: u8 = 14;
/// The parser bounds nesting, but `1+1+1…` makes a tree as deep as it is long.
const STACK_PER_BYTE: usize = if cfg!(debug_assertions) { 1024 } else { 256 };
const BASE_STACK: usize = if cfg!(debug_assertions) { 16 << 20 } else { 1 << 20 };

/// What one walk of a snippet's syntax tree finds. Dynamic imports go unseen.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Analysis {
    /// If not, nothing else is known.
    pub syntax_ok: bool,
    /// The top-level modules outside the standard library that it imports, or uses preloaded.
    pub third_party_imports: BTreeSet<String>,
    /// Whether it has a class statement, at any depth.
    pub defines_classes: bool,
    /// Whether it awaits, or has any `async` statement.
    pub uses_async: bool,
    /// The callbacks that it names in any way.
    pub callbacks: BTreeSet<String>,
}

impl Analysis {
    /// Analyses `code` with the tool sources of `env`. Fails if it is too large or too deep.
    pub fn of(code: &str, env: &Env) -> Result<Self, Error> {
        env.check(code)?;
        let (source, _) = env.source(code);
        let stack = BASE_STACK + STACK_PER_BYTE * source.len();
        stacker::maybe_grow(stack, stack, || match parse_module(&source) {
            Ok(parsed) => {
                let mut walk = Walk { env, found: Self { syntax_ok: true, ..Self::default() } };
                walk.visit_body(parsed.suite());
                Ok(walk.found)
            }
            Err(failure) if failure.error == ParseErrorType::RecursionLimitExceeded => {
                Err(Error::invalid("the code is nested too deeply: the limit is 200 levels"))
            }
            Err(_) => Ok(Self::default()),
        })
    }

    /// Whether a rung offers all that was found.
    pub fn fits(&self, offered: &Capabilities) -> bool {
        (self.third_party_imports.is_empty() || offered.third_party_libs)
            && (!self.defines_classes || offered.classes)
            && (self.callbacks.is_empty() || offered.host_callbacks)
    }
}

struct Walk<'a> {
    env: &'a Env,
    found: Analysis,
}

impl Walk<'_> {
    fn import(&mut self, module: &str) {
        let top = module.split('.').next().unwrap_or(module);
        if !is_known_standard_library(PYTHON_MINOR, top) {
            self.found.third_party_imports.insert(top.into());
        }
    }

    fn mention(&mut self, name: &str) {
        if name == FINAL_VAR || self.env.callbacks.names().any(|callback| callback == name) {
            self.found.callbacks.insert(name.into());
        }
    }
}

impl<'a> Visitor<'a> for Walk<'_> {
    fn visit_stmt(&mut self, statement: &'a Stmt) {
        match statement {
            Stmt::Import(import) => import.names.iter().for_each(|alias| self.import(&alias.name)),
            Stmt::ImportFrom(import) if import.level == 0 => {
                import.module.iter().for_each(|module| self.import(module));
            }
            Stmt::ClassDef(_) => self.found.defines_classes = true,
            Stmt::FunctionDef(function) => self.found.uses_async |= function.is_async,
            Stmt::For(each) => self.found.uses_async |= each.is_async,
            Stmt::With(with) => self.found.uses_async |= with.is_async,
            _ => {}
        }
        walk_stmt(self, statement);
    }

    fn visit_expr(&mut self, expression: &'a Expr) {
        match expression {
            Expr::Name(name) => {
                self.mention(&name.id);
                let preloaded = PRELOADED.iter().find(|(global, _)| name.id == *global);
                if let Some((_, module)) =
                    preloaded.filter(|(global, _)| !self.env.vars.contains_key(*global))
                {
                    self.import(module);
                }
            }
            Expr::Attribute(attribute) => self.mention(&attribute.attr),
            Expr::Await(_) => self.found.uses_async = true,
            _ => {}
        }
        walk_expr(self, expression);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Callbacks;

    fn analyse(code: &str) -> Analysis {
        let callbacks = Callbacks::default().with("ask", async |_| Ok(0.into()));
        Analysis::of(code, &Env::default().callbacks(callbacks)).unwrap()
    }

    fn names(names: &[&str]) -> BTreeSet<String> {
        names.iter().map(|name| name.to_string()).collect()
    }

    #[test]
    fn imports_classes_and_callbacks_are_found_at_any_depth() {
        let found = analyse(
            "import os.path, scipy.stats as s\nfrom . import a\nfrom .b import c\nasync def f():\n  class C:\n    from yaml import x\n    y = f'{np.pi}'\n  alias = ask\n  await x.FINAL_VAR()",
        );
        assert_eq!(found.third_party_imports, names(&["numpy", "scipy", "yaml"]));
        assert_eq!(found.callbacks, names(&["FINAL_VAR", "ask"]));
        assert!(found.syntax_ok && found.defines_classes && found.uses_async);
        let plain = Analysis { syntax_ok: true, ..Analysis::default() };
        assert_eq!(
            analyse("\u{feff}import json\r\n'import numpy; class A: ask()' # await np"),
            plain
        );
        assert_eq!(analyse("import numpy\nclass"), Analysis::default());
        let tools = Env::default().tool_source("t", "class Tool: pass");
        assert!(Analysis::of("1", &tools).unwrap().defines_classes);
    }

    #[test]
    fn no_depth_of_code_overflows_the_stack() {
        for long in [
            "1".to_owned() + &"+1".repeat(1_000_000),
            "f".to_owned() + &"()".repeat(1_000_000),
            "a".to_owned() + &".a".repeat(1_000_000),
        ] {
            assert!(analyse(&long).syntax_ok);
        }
        for deep in ["(", "-", "[", "lambda:", "f'{", "a if a else "] {
            let error = Analysis::of(&(deep.repeat(100_000) + "1"), &Env::default()).unwrap_err();
            assert!(error.to_string().contains("200 levels"), "{deep}: {error}");
        }
    }
}
