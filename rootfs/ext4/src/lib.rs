//! Writes layers or a folder as an ext4 file, with no privilege.
