//! A folder of the host as the source.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::process::Command;

use warmfork_ext4::{Options, from_folder};

use crate::judges::{assert_holds, debugfs, fsck, is_root, names};
use crate::{run, scratch, unprivileged};

#[test]
fn a_folder_is_copied_as_it_is() {
    let dir = scratch();
    let (tree, image) = (dir.path().join("tree"), dir.path().join("image"));
    let shell = |script| run(Command::new("sh").args(["-ec", script]).current_dir(&dir));
    shell(
        "mkdir -p tree/a/b outside; ln -s tree alias; cd tree; echo data > a/file; mkfifo a/fifo
         ln a/file a/b/same; ln -s ../outside out; truncate -s 1M hole; chmod 4711 hole",
    );
    rustix::fs::setxattr(tree.join("a"), "user.note", b"x", rustix::fs::XattrFlags::empty())
        .unwrap();
    if is_root() {
        shell("mknod tree/null c 1 3; chown -h 70000:9 tree/out tree/a/file");
    }
    from_folder(&dir.path().join("alias"), &image, &Options::default()).unwrap();
    fsck(&image);
    assert_eq!(names(&image, "/a"), "b fifo file");
    if is_root() {
        assert_holds(&image, &tree, i64::MAX);
    }
}

#[test]
fn a_plain_users_files_become_roots_and_the_image_is_not_among_them() {
    let dir = scratch();
    let image = dir.path().join("image");
    unprivileged(|| {
        symlink("anywhere", dir.path().join("mine")).unwrap();
        from_folder(dir.path(), &image, &Options::default()).unwrap();
    });
    assert_eq!(names(&image, "/"), "mine");
    assert!(debugfs(&image, "ls -p").contains("/120777/0/0/mine/"));
}

#[test]
fn a_file_can_be_over_4_gib() {
    use std::io::{Read, Seek, SeekFrom};
    let (source, dir) = (scratch(), scratch());
    let image = dir.path().join("image");
    File::create(source.path().join("huge")).unwrap().write_all_at(b"end", 5 << 30).unwrap();
    from_folder(source.path(), &image, &Options::default()).unwrap();
    fsck(&image);
    let (mut huge, mut end) = (crate::judges::view(&image).open("/huge").unwrap(), Vec::new());
    huge.seek(SeekFrom::Start((5 << 30) - 1)).unwrap();
    huge.read_to_end(&mut end).unwrap();
    assert_eq!(end, b"\0end");
}

#[test]
fn what_is_no_folder_is_refused() {
    let dir = scratch();
    fs::write(dir.path().join("file"), "").unwrap();
    for name in ["file", "missing"] {
        let image = dir.path().join("image");
        let error = from_folder(&dir.path().join(name), &image, &Options::default()).unwrap_err();
        assert!(error.is_bad_input() && error.to_string().contains(name), "{error}");
    }
}
