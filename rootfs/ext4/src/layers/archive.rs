//! Reads tar entries. The `tar` crate only decodes a header's fields here: its own reader breaks on
//! an extended attribute that holds a newline, takes a long name of any size into memory, and does
//! not know PAX sparse files.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use rustix::fs::FileType;
use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::pax::{self, Overrides};
use crate::Refusal;
use crate::budget::Allowance;
use crate::disk::Xattr;
use crate::error::Fault;
use crate::tree::Attributes;

const RECORD: u64 = 512;
/// For all that precedes one entry.
const MAX_EXTENSION_BYTES: u64 = 4 << 20;
const MAX_SPARSE_REGIONS: u64 = 1 << 20;

pub(super) struct Entry {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub attributes: Attributes,
    pub xattrs: Vec<Xattr>,
}

pub(super) enum Kind {
    Folder,
    /// The archive then reads as the data of `regions`, end to end.
    File {
        size: u64,
        regions: Vec<Range<u64>>,
    },
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    Special {
        kind: FileType,
        major: u32,
        minor: u32,
    },
}

pub(super) struct Archive<R> {
    /// Limited to the data of the current entry.
    tar: io::Take<R>,
    padding: u64,
}

impl<R: Read> Read for Archive<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.tar.read(buffer)
    }
}

impl<R: BufRead> Archive<R> {
    pub fn new(tar: R) -> Self {
        Self { tar: tar.take(0), padding: 0 }
    }

    /// `current` is kept at the path of the entry that is being read, for messages.
    pub fn next(
        &mut self,
        bytes: &mut Allowance,
        current: &mut Option<Vec<u8>>,
    ) -> Result<Option<Entry>, Fault> {
        let mut overrides = Overrides::default();
        let mut extension_bytes = 0u64;
        loop {
            self.skip_data()?;
            *current = None;
            let Some(header) = self.header(bytes)? else {
                return if extension_bytes == 0 { Ok(None) } else { Err(Refusal::Cut.into()) };
            };
            let flag = header.entry_type().as_byte();
            if !b"xXLKgV".contains(&flag) {
                let path = overrides.sparse_path.take().or(overrides.path.take());
                let path = current.insert(path.unwrap_or_else(|| header.path_bytes().into()));
                return self.entry(path.clone(), &header, overrides, bytes).map(Some);
            }
            // Like Go's tools, we ignore global records and volume labels.
            let size = header.entry_size().map_err(damaged)?;
            self.start_data(size, bytes)?;
            if b"gV".contains(&flag) {
                continue;
            }
            extension_bytes = extension_bytes.saturating_add(size);
            if extension_bytes > MAX_EXTENSION_BYTES {
                return Err(Refusal::TooMuchMetadata(MAX_EXTENSION_BYTES).into());
            }
            let mut data = vec![0; size as usize];
            self.tar.read_exact(&mut data).map_err(Fault::reading)?;
            let text = || data.split(|&byte| byte == 0).next().map(Vec::from);
            match flag {
                b'L' => overrides.path = text(),
                b'K' => overrides.link = text(),
                _ => overrides.add_records(&data)?,
            }
        }
    }

    fn start_data(&mut self, size: u64, bytes: &mut Allowance) -> Result<(), Refusal> {
        self.tar.set_limit(size);
        self.padding = size.wrapping_neg() % RECORD;
        bytes.spend(size.saturating_add(self.padding))
    }

    fn skip_data(&mut self) -> Result<(), Fault> {
        self.skip_to_limit()?;
        // `umoci insert` ends an archive with the last byte of its last file.
        if !self.at_end()? {
            self.tar.set_limit(self.padding);
            self.skip_to_limit()?;
        }
        self.padding = 0;
        Ok(())
    }

    fn skip_to_limit(&mut self) -> Result<(), Fault> {
        while self.tar.limit() > 0 {
            match self.tar.fill_buf().map_err(Fault::Read)?.len() {
                0 => return Err(Refusal::Cut.into()),
                length => self.tar.consume(length),
            }
        }
        Ok(())
    }

    fn at_end(&mut self) -> Result<bool, Fault> {
        Ok(self.tar.get_mut().fill_buf().map_err(Fault::Read)?.is_empty())
    }

    /// At the end of the archive, reads the rest of the stream.
    fn header(&mut self, bytes: &mut Allowance) -> Result<Option<Header>, Fault> {
        if self.at_end()? {
            return Ok(None);
        }
        let mut header = Header::new_old();
        self.record(header.as_mut_bytes(), bytes)?;
        if header.as_bytes() == &[0; RECORD as usize] {
            return self.trailer(bytes).map(|()| None);
        }
        let (before, after) = (&header.as_bytes()[..148], &header.as_bytes()[156..]);
        let summed = || before.iter().chain(b"        ").chain(after);
        let stated = header.cksum().ok().map(i64::from);
        // Old programs summed signed bytes.
        if stated != Some(summed().map(|&byte| i64::from(byte)).sum())
            && stated != Some(summed().map(|&byte| i64::from(byte as i8)).sum())
        {
            return Err(damaged("a header's checksum is wrong"));
        }
        Ok(Some(header))
    }

    fn record(&mut self, record: &mut [u8; 512], bytes: &mut Allowance) -> Result<(), Fault> {
        bytes.spend(RECORD)?;
        self.tar.get_mut().read_exact(record).map_err(Fault::reading)
    }

    /// Two records of zeros end an archive. One alone is a header that was wiped.
    fn trailer(&mut self, bytes: &mut Allowance) -> Result<(), Fault> {
        let mut must_be_zero = RECORD as usize;
        loop {
            let rest = self.tar.get_mut().fill_buf().map_err(Fault::Read)?;
            let length = rest.len();
            if rest.iter().take(must_be_zero).any(|&byte| byte != 0) {
                return Err(damaged("a header is blank"));
            }
            if length == 0 {
                return Ok(());
            }
            must_be_zero = must_be_zero.saturating_sub(length);
            bytes.spend(length as u64)?;
            self.tar.get_mut().consume(length);
        }
    }

    fn entry(
        &mut self,
        path: Vec<u8>,
        header: &Header,
        mut overrides: Overrides,
        bytes: &mut Allowance,
    ) -> Result<Entry, Fault> {
        let link = overrides.link.take().or_else(|| header.link_name_bytes().map(Vec::from));
        let device = |kind| -> Result<Kind, Fault> {
            let number = |at: usize| field::<u32>(None, &header.as_bytes()[at..at + 8]);
            Ok(Kind::Special { kind, major: number(329)?, minor: number(337)? })
        };
        let kind = match header.as_old().linkflag[0] {
            0 if path.ends_with(b"/") => Kind::Folder,
            0 | b'0' | b'7' | b'S' => self.file(header, &mut overrides, bytes)?,
            b'1' => Kind::HardLink(link.unwrap_or_default()),
            b'2' => Kind::Symlink(link.unwrap_or_default()),
            b'3' => device(FileType::CharacterDevice)?,
            b'4' => device(FileType::BlockDevice)?,
            b'5' => Kind::Folder,
            b'6' => Kind::Special { kind: FileType::Fifo, major: 0, minor: 0 },
            flag => return Err(damaged(format!("its type {:?} is unknown", flag as char))),
        };
        let old = header.as_old();
        let (seconds, nanoseconds) = match overrides.mtime {
            Some(time) => time,
            None => (field(None, &old.mtime)?, 0),
        };
        let attributes = Attributes {
            permissions: (field::<u32>(None, &old.mode)? & 0o7777) as u16,
            uid: field(overrides.uid, &old.uid)?,
            gid: field(overrides.gid, &old.gid)?,
            seconds,
            nanoseconds,
        };
        Ok(Entry { path, kind, attributes, xattrs: overrides.xattrs })
    }

    fn file(
        &mut self,
        header: &Header,
        overrides: &mut Overrides,
        bytes: &mut Allowance,
    ) -> Result<Kind, Fault> {
        let stored = field(overrides.size, &header.as_old().size)?;
        self.start_data(stored, bytes)?;
        let (size, map) = match (header.as_gnu(), overrides.sparse_size) {
            (Some(gnu), _) if header.entry_type().is_gnu_sparse() => {
                (field(None, &gnu.realsize)?, self.map_in_headers(gnu, bytes)?)
            }
            (_, Some(size)) if overrides.sparse_map_in_data => (size, self.map_in_data()?),
            (_, Some(size)) => (size, std::mem::take(&mut overrides.sparse_map)),
            (_, None) => (stored, vec![0, stored]),
        };
        bytes.spend(size.saturating_sub(stored))?;
        let regions = regions(&map, size, self.tar.limit());
        Ok(Kind::File { size, regions: regions.ok_or_else(bad_map)? })
    }

    fn map_in_headers(
        &mut self,
        gnu: &tar::GnuHeader,
        bytes: &mut Allowance,
    ) -> Result<Vec<u64>, Fault> {
        let mut map = Vec::new();
        let mut add = |slots: &[GnuSparseHeader]| {
            for slot in slots.iter().filter(|slot| !slot.is_empty()) {
                map.extend([field::<u64>(None, &slot.offset)?, field(None, &slot.numbytes)?]);
            }
            if map.len() as u64 > 2 * MAX_SPARSE_REGIONS { Err(bad_map()) } else { Ok(()) }
        };
        add(&gnu.sparse)?;
        let mut extended = gnu.is_extended();
        while extended {
            let mut more = GnuExtSparseHeader::new();
            self.record(more.as_mut_bytes(), bytes)?;
            add(&more.sparse)?;
            extended = more.is_extended();
        }
        Ok(map)
    }

    /// A count and then the numbers, one to a line, padded to a record.
    fn map_in_data(&mut self) -> Result<Vec<u64>, Fault> {
        let stored = self.tar.limit();
        let mut number = || {
            let mut line = Vec::new();
            self.tar.by_ref().take(21).read_until(b'\n', &mut line).map_err(Fault::Read)?;
            line.strip_suffix(b"\n").and_then(pax::decimal).ok_or_else(bad_map)
        };
        let count = Some(number()?).filter(|&count| count <= MAX_SPARSE_REGIONS);
        let map =
            (0..2 * count.ok_or_else(bad_map)?).map(|_| number()).collect::<Result<_, _>>()?;
        let padding = (stored - self.tar.limit()).wrapping_neg() % RECORD;
        self.tar.read_exact(&mut vec![0; padding as usize]).map_err(Fault::reading)?;
        Ok(map)
    }
}

/// `None` unless they are in order, lie within `size` and add up to `stored`.
fn regions(map: &[u64], size: u64, stored: u64) -> Option<Vec<Range<u64>>> {
    let (pairs, []) = map.as_chunks() else { return None };
    let (mut regions, mut end, mut total) = (Vec::new(), 0, 0);
    for &[start, length] in pairs {
        end = start.checked_add(length).filter(|&next| start >= end && next <= size)?;
        total += length;
        regions.push(start..end);
    }
    (total == stored).then_some(regions)
}

/// A number in a header, unless PAX gave it: octal, blank, or signed binary after a high bit.
fn field<T: TryFrom<i128>>(given: Option<u64>, raw: &[u8]) -> Result<T, Fault> {
    let value = if given.is_some() {
        given.map(i128::from)
    } else if raw[0] & 0x80 != 0 {
        let top = i128::from((raw[0] << 1) as i8 >> 1);
        Some(raw[1..].iter().fold(top, |value, &byte| value << 8 | i128::from(byte)))
    } else {
        let digits = raw.split(|&byte| byte == 0).next().unwrap_or_default().trim_ascii();
        digits.iter().try_fold(0, |value, &digit| {
            Some(value << 3 | i128::from(char::from(digit).to_digit(8)?))
        })
    };
    let value = value.and_then(|value| value.try_into().ok());
    value.ok_or_else(|| damaged("a number in its header is malformed or too large"))
}

fn bad_map() -> Fault {
    damaged("its map of holes is malformed")
}

fn damaged(why: impl ToString) -> Fault {
    Refusal::Damaged(why.to_string()).into()
}
