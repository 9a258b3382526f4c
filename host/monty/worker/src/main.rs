//! The Monty parent, and the confined children that it forks. Its standard input is the control
//! socket, and its one argument is when it expires, in nanoseconds of `CLOCK_BOOTTIME`.

mod allocator;
mod bridge;
mod child;
mod confine;
mod errors;
mod interpreter;
mod json;
mod kill_timer;
mod parent;
mod program;
mod scan;
mod shims;
mod stdout;

fn main() {
    if let Err(error) = parent::serve() {
        parent::refuse(&error);
    }
}
