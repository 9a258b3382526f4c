//! One lab at a time on a machine: each takes a core and gigabytes of memory.

use std::fs::{File, TryLockError};
use std::io::ErrorKind;

use anyhow::{Context, Result};

use crate::say;

const PATH: &str = "/tmp/warmfork-lab.lock";

/// Takes the lock with flock(2), so that flock(1) shares it. It is held until the file is dropped.
pub fn acquire() -> Result<File> {
    // Read-only if it exists, because another user may own it.
    let file = match File::open(PATH) {
        Err(error) if error.kind() == ErrorKind::NotFound => File::create(PATH),
        opened => opened,
    };
    let file = file.context(PATH)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            say!("waiting for another lab on this machine to end ({PATH})");
            file.lock().context(PATH)?;
        }
        Err(TryLockError::Error(error)) => return Err(error).context(PATH),
    }
    Ok(file)
}
