//! The text that Monty is given: the snippet, with shims before it and a few insertions in it.

use monty_types::MontyObject;
use ruff_python_ast::ExceptHandlerExceptHandler;
use ruff_text_size::{Ranged, TextRange, TextSize};

use crate::shims;

/// No snippet that has a name with this prefix is run.
pub const RESERVED_PREFIX: &str = "_warmfork_";
const CAUGHT: &str = "_warmfork_caught";

pub struct Program<'a> {
    source: &'a str,
    shims: String,
    insertions: Vec<(usize, String)>,
}

impl<'a> Program<'a> {
    pub fn new(source: &'a str) -> Self {
        Self { source, shims: String::new(), insertions: Vec::new() }
    }

    pub fn add_shim(&mut self, shim: &str) {
        self.shims += shim;
    }

    /// Of insertions at one place, the earlier ends up outside.
    pub fn pass_through(&mut self, function: &str, expression: TextRange) {
        self.insert(expression.start(), format!("{function}(("));
        self.insert(expression.end(), "))".into());
    }

    pub fn note_wait(&mut self, wait: TextRange) {
        let line = line_at(self.source, wait.start());
        self.insert(wait.start(), format!("({}({line}) or (", shims::NOTE_WAIT));
        self.insert(wait.end(), "))".into());
    }

    /// Has a handler show what it caught, so that it cannot swallow a gap in Monty.
    pub fn guard(&mut self, handler: &ExceptHandlerExceptHandler) {
        match (&handler.type_, &handler.name) {
            (_, Some(_)) => {}
            (Some(class), None) => {
                self.insert(self.colon_after(class.end()), format!(" as {CAUGHT}"))
            }
            (None, None) => self
                .insert(self.colon_after(handler.start()), format!(" BaseException as {CAUGHT}")),
        }
        let name = handler.name.as_ref().map_or(CAUGHT, |name| name.as_str());
        let check = format!("_warmfork_guard({name}, {})", u8::from(handler.name.is_some()));
        let Some(first) = handler.body.first() else { return };
        let before = self.source[..first.start().to_usize()].rsplit('\n').next().unwrap_or("");
        let separator = if before.trim().is_empty() { format!("\n{before}") } else { "; ".into() };
        self.insert(first.start(), check + &separator);
    }

    pub fn text(&mut self) -> String {
        self.insertions.sort_by_key(|(offset, _)| *offset);
        let mut text = self.shims.clone();
        let mut copied = 0;
        for (offset, insertion) in &self.insertions {
            text.extend([&self.source[copied..*offset], insertion]);
            copied = *offset;
        }
        text + &self.source[copied..]
    }

    /// Maps each line of [`Self::text`], by its number, to the snippet's. A shim's maps to none.
    pub fn snippet_lines(&self) -> Vec<Option<u32>> {
        let mut lines = vec![None; 1 + self.shims.lines().count()];
        let mut added = self.insertions.iter().filter(|(_, text)| text.contains('\n')).peekable();
        let mut end = 0;
        for (number, line) in (1..).zip(self.source.split('\n')) {
            end += line.len() + 1;
            lines.push(Some(number));
            while added.next_if(|(offset, _)| *offset < end).is_some() {
                lines.push(Some(number));
            }
        }
        lines
    }

    fn colon_after(&self, offset: TextSize) -> TextSize {
        let distance = self.source[offset.to_usize()..].find(':').unwrap_or(0);
        offset + TextSize::new(distance as u32)
    }

    fn insert(&mut self, offset: TextSize, text: String) {
        self.insertions.push((offset.to_usize(), text));
    }
}

/// The globals with the reserved prefix that `text` names, and that no shim defines.
pub fn reserved_inputs(text: &str) -> impl Iterator<Item = (String, MontyObject)> {
    let calls = [shims::CALL_SYNC, shims::CALL_ASYNC, shims::CHECK_CAUGHT, shims::NOTE_WAIT]
        .map(|name| (name.into(), MontyObject::Function { name: name.into(), docstring: None }));
    let builtins = shims::BUILTINS.into_iter().filter_map(|name| {
        Some((format!("{RESERVED_PREFIX}{name}"), MontyObject::builtin_function_from_name(name)?))
    });
    builtins.chain(calls).filter(|(name, _)| text.contains(name.as_str()))
}

pub fn line_at(source: &str, offset: TextSize) -> u32 {
    1 + source.bytes().take(offset.to_usize()).filter(|byte| *byte == b'\n').count() as u32
}
