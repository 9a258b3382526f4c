use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use warmfork_objects::{Bucket, Error, Headers, Object, Table};

/// Ends in the middle of a block, and holds scattered blocks, written zeros and a long run.
const LENGTH: u64 = (64 << 20) + 100;

fn sparse_file() -> Arc<File> {
    let (file, mut random) = (blank(), fastrand::Rng::with_seed(1));
    let mut write = |offset, length| {
        let mut bytes = vec![0; length];
        random.fill(&mut bytes);
        file.write_all_at(&bytes, offset).unwrap();
    };
    (0..200).for_each(|index| write(index * 100 * 1024, 4096));
    write(40 << 20, 9 << 20);
    write(LENGTH - 7, 7);
    file.write_all_at(&[0; 1 << 20], 30 << 20).unwrap();
    file.into()
}

fn blank() -> File {
    let file = tempfile::tempfile().unwrap();
    file.set_len(LENGTH).unwrap();
    file
}

fn bytes_of(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; LENGTH as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

#[tokio::test]
async fn a_file_comes_back_whole_and_sparse_and_an_upload_resumes() {
    let (folder, file) = (tempfile::tempdir().unwrap(), sparse_file());
    let bucket = Bucket::open(&format!("file://{}", folder.path().display())).unwrap();
    let table = Arc::new(Table::of(&file).unwrap());
    let upload = async || {
        let objects = AtomicU64::new(0);
        let count = |_| _ = objects.fetch_add(1, Ordering::Relaxed);
        bucket.upload("files/one", (&file, &table), &count).await.unwrap();
        objects.into_inner()
    };
    assert_eq!((upload().await, upload().await), (table.parts() as u64 + 1, 0));
    std::fs::remove_file(folder.path().join("files/one/1")).unwrap();
    assert_eq!(upload().await, 1);

    let fetched = bucket.read("files/one", Object::Table).await.unwrap();
    let (fetched, copy) = (Table::decode(&fetched, &table.hash()).unwrap(), blank());
    for part in 0..fetched.parts() {
        let packed = bucket.read("files/one", Object::Part(part)).await.unwrap();
        fetched.unpack(&packed, Object::Part(part), &copy).unwrap();
    }
    assert!(bytes_of(&copy) == bytes_of(&file));
    assert!(copy.metadata().unwrap().blocks() * 512 < 12 << 20);
    assert_eq!(Table::of(&copy).unwrap(), *table);

    let (copy, headers) = (blank(), Headers::default());
    let spans = table.spans_of((0..1025).filter(|chunk| chunk % 7 != 0));
    for span in spans.into_iter().chain(table.spans_of((0..1025).step_by(7))) {
        let packed = bucket.read_span("files/one", (&table, &headers), span).await.unwrap();
        assert_eq!(packed, table.pack(&file, span).unwrap());
        table.unpack(&packed, span, &copy).unwrap();
    }
    assert!(bytes_of(&copy) == bytes_of(&file));
    assert_eq!(
        [Object::Span(127, 129), Object::Span(3, 3)].map(|it| table.rows_of(it)),
        [None, None]
    );

    assert_eq!(bucket.folders("files").await.unwrap(), ["files/one"]);
    bucket.remove("files/one").await.unwrap();
    assert!(bucket.folders("files").await.unwrap().is_empty());
}

#[test]
fn nothing_spoiled_is_written() {
    let (file, mut random) = (sparse_file(), fastrand::Rng::with_seed(2));
    let table = Table::of(&file).unwrap();
    let (packed, original, copy) =
        (table.pack(&file, Object::Part(0)).unwrap(), bytes_of(&file), blank());
    let mut refusals = 0;
    for _ in 0..100 {
        let mut spoiled = packed.clone();
        let end = if random.bool() { 600 } else { spoiled.len() };
        let at = random.usize(..end);
        if random.bool() {
            spoiled[at] ^= 1 << random.u8(..8)
        } else {
            spoiled.truncate(at)
        }
        refusals += usize::from(matches!(
            table.unpack(&spoiled, Object::Part(0), &copy),
            Err(Error::Damaged(_))
        ));
    }
    // A frame has a few bits that change nothing.
    assert!(refusals >= 95, "{refusals}");
    assert!(bytes_of(&copy).iter().zip(original).all(|(&got, own)| got == 0 || got == own));
    assert!(matches!(table.unpack(&packed, Object::Part(1), &copy), Err(Error::Damaged(_))));
    assert!(matches!(Table::decode(&table.encode()[..56], &table.hash()), Err(Error::Damaged(_))));

    file.write_all_at(b"decay", 0).unwrap();
    assert!(matches!(table.pack(&file, Object::Part(0)), Err(Error::Damaged(_))));
}
