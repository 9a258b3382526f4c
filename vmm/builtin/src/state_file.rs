//! The file that holds all of a saved guest but its memory and disk.
//!
//! A magic number; then the version, the body's length and the body's CRC-32, each 32 bits and
//! little-endian; then the body, in postcard. Any change to a saved type needs a new version.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use serde::Serialize;
use serde::de::DeserializeOwned;
use warmfork_control::builtin::STATE_VERSION;

const MAGIC: &[u8; 8] = b"WFSTATE\n";
const HEADER_BYTES: usize = 20;
const MAX_BODY_BYTES: usize = 2 << 20;

#[derive(Debug, thiserror::Error)]
pub enum StateFileError {
    #[error("it is not a state file of the built-in monitor")]
    Foreign,
    #[error("it has version {0}, and this monitor reads version {STATE_VERSION}")]
    Version(u32),
    #[error("its body is {0} bytes long, over the limit of {MAX_BODY_BYTES}")]
    TooLarge(usize),
    #[error("it is cut short")]
    Truncated,
    #[error("it is damaged: its checksum is {found:#010x}, not {recorded:#010x}")]
    Checksum { recorded: u32, found: u32 },
    #[error("its body is malformed: {0}")]
    Malformed(postcard::Error),
    #[error(transparent)]
    Io(io::Error),
}

pub fn write(file: &File, state: &impl Serialize) -> Result<(), StateFileError> {
    let body = postcard::to_stdvec(state).map_err(StateFileError::Malformed)?;
    if body.len() > MAX_BODY_BYTES {
        return Err(StateFileError::TooLarge(body.len()));
    }
    let words = [STATE_VERSION, body.len() as u32, crc32fast::hash(&body)].map(u32::to_le_bytes);
    file.write_all_at(&[MAGIC, words.as_flattened(), &body].concat(), 0).map_err(StateFileError::Io)
}

pub fn read<T: DeserializeOwned>(file: &File) -> Result<T, StateFileError> {
    let header = read_exactly(file, 0, HEADER_BYTES)?;
    let words = header.strip_prefix(MAGIC).ok_or(StateFileError::Foreign)?.as_chunks().0;
    let [version, length, recorded] = std::array::from_fn(|at| u32::from_le_bytes(words[at]));
    if version != STATE_VERSION {
        return Err(StateFileError::Version(version));
    }
    if length as usize > MAX_BODY_BYTES {
        return Err(StateFileError::TooLarge(length as usize));
    }
    let body = read_exactly(file, HEADER_BYTES, length as usize)?;
    let found = crc32fast::hash(&body);
    if found != recorded {
        return Err(StateFileError::Checksum { recorded, found });
    }
    postcard::from_bytes(&body).map_err(StateFileError::Malformed)
}

fn read_exactly(file: &File, offset: usize, length: usize) -> Result<Vec<u8>, StateFileError> {
    let mut bytes = vec![0; length];
    match file.read_exact_at(&mut bytes, offset as u64) {
        Ok(()) => Ok(bytes),
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            Err(StateFileError::Truncated)
        }
        Err(error) => Err(StateFileError::Io(error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_after(damage: impl FnOnce(&File) -> io::Result<()>) -> Result<String, StateFileError> {
        let file = tempfile::tempfile().unwrap();
        write(&file, &"registers").unwrap();
        damage(&file).unwrap();
        read(&file)
    }

    #[test]
    fn an_intact_file_reads_back() {
        assert_eq!(read_after(|_| Ok(())).unwrap(), "registers");
    }

    #[test]
    fn each_kind_of_damage_is_named() {
        let overwrite = |offset| read_after(|file| file.write_all_at(&[0x7f], offset)).unwrap_err();
        assert!(matches!(overwrite(0), StateFileError::Foreign));
        assert!(matches!(overwrite(8), StateFileError::Version(0x7f)));
        assert!(matches!(overwrite(15), StateFileError::TooLarge(_)));
        assert!(matches!(overwrite(25), StateFileError::Checksum { .. }));
        for length in [0, 19, 25] {
            let cut = read_after(|file| file.set_len(length));
            assert!(matches!(cut, Err(StateFileError::Truncated)));
        }
    }

    #[test]
    fn what_could_not_be_read_is_not_written() {
        let result = write(&tempfile::tempfile().unwrap(), &"x".repeat(MAX_BODY_BYTES));
        assert!(matches!(result, Err(StateFileError::TooLarge(_))));
    }
}
