//! Why a guest stopped short, and what that means for the caller.

use std::fmt;

use warmfork_snippet::{Ending, Exception, Failure};
use wasmtime::Trap;
use wasmtime_wasi::I32Exit;

/// The error with which the host unwinds a guest.
#[derive(Debug)]
pub enum Stop {
    Ended(Ending),
    /// The snippet needs something that Linux has and this rung has not.
    Gap {
        what: String,
        line: Option<u32>,
    },
    Broken(String),
}

impl fmt::Display for Stop {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

impl std::error::Error for Stop {}

/// What the host itself saw of a run.
pub struct Witnessed {
    pub callback_fired: bool,
    pub memory_refused: bool,
}

pub fn interpret(error: wasmtime::Error, witnessed: Witnessed) -> Result<Ending, Failure> {
    let (class, reason, line) = match error.downcast::<Stop>() {
        Ok(Stop::Ended(ending)) => return Ok(ending),
        Ok(Stop::Broken(why)) => return Err(Failure::Broken(why)),
        Ok(Stop::Gap { what, line }) => {
            ("NotImplementedError", format!("CPython on WASI lacks {what}"), line)
        }
        Err(_) if witnessed.memory_refused => return Ok(Ending::OutOfMemory),
        Err(error) => {
            if let Some(I32Exit(status)) = error.downcast_ref() {
                return Ok(Ending::Exited(*status));
            }
            let class = match error.downcast_ref() {
                Some(Trap::StackOverflow) => "RecursionError",
                _ => "SystemError",
            };
            let cause = clip(error.root_cause().to_string(), 256);
            (class, format!("CPython on WASI crashed ({cause})"), None)
        }
    };
    if !witnessed.callback_fired {
        return Err(Failure::Rejected(reason));
    }
    let message = format!("{reason}, and a callback has fired, so no other rung can take over");
    let traceback = format!("{class}: {message}\n");
    Ok(Ending::Raised(Exception { class: class.into(), message, traceback, line }))
}

pub fn clip(mut text: String, max_bytes: usize) -> String {
    text.truncate(text.floor_char_boundary(max_bytes));
    text
}

pub fn broken<E: fmt::Display>(what: &str) -> impl FnOnce(E) -> Failure {
    move |error| Failure::Broken(format!("{what}: {error:#}"))
}
