//! Objects of version 1, as that version wrote them, must read whole. Never change one.

use std::os::unix::fs::FileExt;

use warmfork_objects::blocks::{self, Name};
use warmfork_objects::{Object, Table};

const TABLE_HASH: &str = "5b9d5b26f5eba53359329c4272a3ebc878ab216db8a63d93c6cb0283f0629730";
const ROOT: &str = "000000000000000700000000000000043de0f8305af7d3804abb3e44085a805d13c8d2564d9fa2006c0034e7bc521118";

#[test]
fn a_files_table_and_part() {
    let table = Table::decode(include_bytes!("fixtures/table-1"), TABLE_HASH).unwrap();
    let mut expected = vec![0; 200_005];
    expected[..5].copy_from_slice(b"first");
    expected[200_000..].copy_from_slice(b"final");
    let (file, mut found) = (tempfile::tempfile().unwrap(), vec![1; expected.len()]);
    table.unpack(include_bytes!("fixtures/part-1"), Object::Part(0), &file).unwrap();
    file.read_exact_at(&mut found, 0).unwrap();
    assert!(found == expected);
    // Files that are stored already are found by it.
    assert_eq!(Table::of(&file).unwrap().hash(), TABLE_HASH);
}

#[test]
fn a_volumes_index_and_block() {
    let index = ROOT.parse::<Name>().unwrap().unpack(include_bytes!("fixtures/index-1")).unwrap();
    let block = blocks::entry(&index, 2).unwrap();
    assert_eq!((blocks::entries(&index).count(), block.origin()), (1, (7, 3)));
    assert!(block.path().starts_with("0000000000000007/0000000000000003"));
    assert!(block.unpack(include_bytes!("fixtures/block-1")).unwrap() == [b'v'; 256 << 10]);
}
