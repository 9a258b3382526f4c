//! Starting a process that carries out its [`Plan`] in the agent's memory, on a stack of its own.

use std::io;
use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::Pid;

use crate::launch::Plan;

const STACK_WORDS: usize = 1024;

/// Before Linux 5.16, a signal that dumps core kills every process that shares the memory.
pub static IS_SAFE: LazyLock<bool> = LazyLock::new(|| {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let version = release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok());
    version.ge([5, 16])
});

/// The memory that the process uses until it has become its program.
pub struct Loan(Rc<Terms>);

struct Terms {
    plan: Plan,
    /// Only its spare capacity is used.
    _stack: Vec<u128>,
    /// The kernel clears it when the process leaves our memory, by `execve` or by its end.
    is_in_use: AtomicU32,
}

impl Drop for Loan {
    fn drop(&mut self) {
        // One that was killed at once may still be running, and then its memory is never freed.
        if self.0.is_in_use.load(Ordering::Acquire) != 0 {
            std::mem::forget(self.0.clone());
        }
    }
}

pub fn start(mut arguments: libc::clone_args, plan: Plan) -> io::Result<(Pid, Loan)> {
    let mut stack = Vec::with_capacity(STACK_WORDS);
    arguments.stack = stack.as_mut_ptr() as u64;
    let loan = Loan(Rc::new(Terms { plan, _stack: stack, is_in_use: 1.into() }));
    arguments.flags |= (libc::CLONE_VM | libc::CLONE_CHILD_CLEARTID) as u64;
    arguments.child_tid = loan.0.is_in_use.as_ptr() as u64;
    arguments.stack_size = (STACK_WORDS * size_of::<u128>()) as u64;
    let result: libc::c_long;
    // SAFETY: the child never returns here. It writes only to its aligned stack, and the loan keeps
    // that and the plan in place for as long as it uses them.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, rdx",
            "call {begin}",
            "2:",
            begin = sym begin,
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const arguments,
            in("rsi") size_of_val(&arguments),
            in("rdx") &raw const loan.0.plan,
            out("rcx") _,
            out("r11") _,
        );
    }
    let Some(pid) = Pid::from_raw(result.max(0) as i32) else {
        loan.0.is_in_use.store(0, Ordering::Release);
        return Err(io::Error::from_raw_os_error(-result as i32));
    };
    Ok((pid, loan))
}

extern "C" fn begin(plan: &Plan) -> ! {
    // If the agent had yet to sleep, `execve` would move it to a CPU whose pages are all untouched.
    rustix::thread::sched_yield();
    crate::quiet::use_every_cpu();
    plan.carry_out()
}
