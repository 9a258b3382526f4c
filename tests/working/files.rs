use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::json;
use warmfork_tests::{Finish, JSON, assert_fields, eventually, scratch, size, tool};

use super::{ODD, escape, noise};
use crate::building::{Workshop, text};

pub fn files_keep_their_bytes_modes_and_names(shop: &Workshop) {
    let (api, sandbox) = (shop.api, shop.sandbox());
    let at =
        |verb: &str, path: &str| format!("{}/files{verb}?path={}", sandbox.path(), escape(path));
    let (path, bytes) = (format!("/work/new/{ODD}"), noise(size(700_000, 9_000_000)));
    let written = api.put_bytes(&format!("{}&mode=4750", at("", &path)), &bytes).json(200);
    assert_fields!(written, {"name": ODD, "kind": "file", "size": bytes.len(), "mode": "4750"});
    let read = api.get(&at("", &path));
    assert!(read.bytes == bytes && read.header("warmfork-mode") == Some("4750"));
    assert_fields!(sandbox.exec(&["stat", "-c", "%a %s", &path]), {"stdout": format!("4750 {}\n", bytes.len())});

    // Uploads at once keep apart, although one of them is refused.
    let pieces = bytes.chunks(bytes.len() / 8).enumerate();
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(api.put_bytes(&at("", "/work"), &bytes).status == 409));
        for (number, piece) in pieces {
            scope.spawn(move || {
                let route = at("", &format!("/tmp/{number}"));
                api.put_bytes(&route, piece).json(200);
                assert!(api.get(&route).bytes == piece, "upload {number} differs");
            });
        }
    });

    // An upload that is given up leaves the old file, and no draft.
    let mut half = std::net::TcpStream::connect(&api.address).unwrap();
    write!(
        half,
        "PUT {} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999\r\n\r\n",
        at("", &path)
    )
    .unwrap();
    half.write_all(&bytes[..300_000]).unwrap();
    let entries = || api.get(&at("/list", "/work/new")).json(200).as_array().unwrap().len();
    eventually("there is a draft", || entries() == 2);
    drop(half);
    eventually("the draft is gone", || entries() == 1);
    assert_eq!(api.get(&at("/stat", &path)).json(200), written);
    assert_fields!(api.put_bytes(&at("", &path), b"").json(200), {"size": 0, "mode": "4750"});
    assert_eq!(api.get(&at("", &path)).bytes, b"");

    sandbox.sh("ln -s /nowhere /work/link; mkfifo /work/fifo");
    assert_fields!(sandbox.post("files/mkdir", json!({"path": "work/a/b", "mode": "700"})).json(200), {"kind": "folder", "mode": "700"});
    sandbox.post("files/move", json!({"from": path, "to": "/work/moved/x"})).json(200);
    let listed = api.get(&at("/list", "/work")).json(200);
    let column = |name: &str| {
        listed.as_array().unwrap().iter().map(|it| it[name].clone()).collect::<Vec<_>>()
    };
    assert_eq!(column("name"), ["a", "fifo", "link", "moved", "new"]);
    assert_eq!(column("kind"), ["folder", "other", "link", "folder", "folder"]);
    assert_fields!(listed[2], {"target": "/nowhere"});

    api.get(&at("", &path)).refuses(404, "file_not_found", "名前");
    api.get(&at("", "/work")).refuses(409, "file_error", "Is a directory");
    api.get(&at("", "/work/fifo")).refuses(409, "file_error", "not a regular file");
    api.put_bytes(&at("", "/work/moved/x/y"), &bytes).refuses(409, "file_error", "/work/moved/x/y");
    api.put_bytes(&format!("{}&mode=rwx", at("", "x")), b"").refuses(
        400,
        "invalid_argument",
        "octal",
    );
    api.get(&at("", "a\0b")).refuses(400, "invalid_argument", "NUL");
    api.put_bytes(&format!("{}%FF", at("", "x")), b"").refuses(400, "invalid_argument", "UTF-8");
    api.send("DELETE", &at("", "/work"), &[JSON], r#"{"recursive": true}"#).refuses(
        422,
        "invalid_field",
        "recursive",
    );
    api.delete(&at("", "/work")).refuses(409, "file_error", "not empty");
    api.delete(&format!("{}&recursive=true", at("", "/work/.."))).refuses(
        409,
        "file_error",
        "root",
    );
    api.delete(&format!("{}&recursive=true", at("", "/work/a/.."))).refuses(
        409,
        "file_error",
        "ends in",
    );
    sandbox.sh("ln -s moved /work/alias");
    api.delete(&format!("{}&recursive=true", at("", "/work/alias/"))).json(204);
    assert_eq!(sandbox.sh("cd /work; echo * moved/*"), "a fifo link moved new moved/x");
    let misspelt = api.put_bytes(&format!("{}&mdoe=7", at("", "x")), &vec![0; 20 << 20]);
    misspelt.refuses(422, "invalid_field", "mdoe");
    let as_nobody = |path| api.put_bytes(&format!("{}&user=nobody", at("", path)), b"x");
    if shop.is_microvm() {
        as_nobody("/work/moved/x").refuses(403, "permission_denied", "/work/moved/x");
        assert_fields!(as_nobody("/tmp/mine").json(200), {"uid": 65534, "mode": "644"});
    } else {
        as_nobody("/tmp/mine").refuses(409, "file_error", "the only user");
    }
    api.put_bytes(&at("", "/work/link"), b"through").json(200);
    assert_eq!(sandbox.sh("cat /nowhere"), "through");

    // `rename` refuses the second move, and on an overlay the first too.
    let survey = |folder: &str| {
        let list = "find . -printf '%p %y %m %Ts %l\\n' -type f -exec md5sum {} ';' | sort";
        sandbox.sh(&format!("cd {folder}; {list}"))
    };
    for (from, to) in [("/etc/default", "/etc/moved"), ("/work", "/dev/shm/work")] {
        let before = survey(from);
        sandbox.post("files/move", json!({"from": from, "to": to})).json(200);
        assert_eq!(survey(to), before);
        api.get(&at("/stat", from)).refuses(404, "file_not_found", from);
    }
    sandbox.post("files/move", json!({"from": "/dev", "to": "/dev/shm/dev"})).refuses(
        409,
        "file_error",
        "inside itself",
    );
    sandbox.post("files/move", json!({"from": "/dev/shm/work", "to": "/work"})).json(200);
    api.delete(&format!("{}&recursive=true", at("", "/work"))).json(204);
    api.get(&at("/stat", "/work")).refuses(404, "file_not_found", "/work");
}

pub fn folders_travel_whole_or_fail(shop: &Workshop) {
    let (sandbox, folder) = (shop.sandbox(), scratch());
    let (source, copy) = (folder.path().join("source"), folder.path().join("copy"));
    let deep = source.join("long name ".repeat(20)).join(ODD);
    fs::create_dir_all(&deep).unwrap();
    fs::create_dir(source.join("empty")).unwrap();
    fs::write(deep.join(OsStr::from_bytes(b"not \xff text")), noise(400_000)).unwrap();
    fs::write(source.join("run"), "#!/bin/sh\necho ran").unwrap();
    fs::set_permissions(source.join("run"), Permissions::from_mode(0o751)).unwrap();
    fs::set_permissions(&deep, Permissions::from_mode(0o710)).unwrap();
    symlink("../outside", source.join("link")).unwrap();
    tool("touch", &["-d", "2001-02-03", text(&deep), text(&source.join("run"))]);

    let inside = |path: &str| format!("{}:{path}", sandbox.id());
    shop.client(&["cp", text(&source), &inside("/in")]).finish().ok();
    assert_eq!(sandbox.sh("/in/run"), "ran");
    shop.client(&["cp", &inside("/in"), text(&copy)]).finish().ok();
    tool("diff", &["-r", "--no-dereference", text(&source), text(&copy)]);
    let modes = |root| {
        tool(
            "sh",
            &["-c", "find \"$0\" -mindepth 1 -printf '%m %y %Ts %P\\0' | sort -z", text(root)],
        )
    };
    assert_eq!(modes(&source), modes(&copy));
    shop.client(&["cp", text(&source.join("run")), &inside("/tmp")]).finish().ok();
    shop.client(&["cp", &inside("/tmp/run"), text(&copy.join("empty"))]).finish().ok();
    assert_eq!(tool(copy.join("empty/run"), &[]), "ran\n");
    // A large file is sent with its length, and one of `/proc` claims to have none.
    let large = copy.join("large");
    fs::write(&large, noise((1 << 20) + 1)).unwrap();
    for file in [text(&large), "/proc/version"] {
        shop.client(&["cp", file, &inside("/tmp/one")]).finish().ok();
        assert_eq!(sandbox.sh("md5sum /tmp/one")[..32], tool("md5sum", &[file])[..32]);
    }
    shop.client(&["cp", &inside("/nonesuch"), text(&copy)]).finish().fails(1, &["/nonesuch"]);
    // It is refused by name, though much of the archive would come before it.
    sandbox.sh("mkdir /tmp/shut; cd /tmp/shut; for f in $(seq 9); do seq 50000 >$f; done; chmod 0 $(ls -U | tail -1)");
    let user = if shop.is_microvm() { "&user=nobody" } else { "" };
    let shut = sandbox.get(&format!("files/archive?path=/tmp/shut{user}"));
    shut.refuses(403, "permission_denied", "the entry");

    let archive = |options: &[&str]| {
        let file = folder.path().join("archive.tar");
        tool("tar", &[&["-cPf", text(&file), "-C", text(&source)], options].concat());
        fs::read(file).unwrap()
    };
    let unpack = |bytes: &[u8]| {
        shop.api.put_bytes(&format!("{}/files/archive?path=/out/x", sandbox.path()), bytes)
    };
    unpack(&archive(&["--transform", "s,^,../,", "run"])).refuses(409, "file_error", "would leave");
    unpack(&archive(&["run"])[..1024]).refuses(409, "file_error", "ends early");
    unpack(&archive(&["-z", "."])).refuses(409, "file_error", "uncompressed tar");
    assert_eq!(sandbox.sh("ls /out"), "x");

    // Archives that arrive at once make the same folders.
    let count = size(100, 400);
    (0..count)
        .for_each(|number| fs::create_dir_all(source.join(format!("many/{number}"))).unwrap());
    let (api, many) = (shop.api, archive(&["many"]));
    let route = format!("{}/files/archive?path=/shared", sandbox.path());
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| api.put_bytes(&route, &many).json(204));
        }
    });
    assert_eq!(sandbox.sh("ls /shared/many | wc -l"), count.to_string());

    // What was there outlives an entry that is cut, or that a link would lead out.
    sandbox.sh("cd /out; echo old >x/run; echo old >run; ln -s .. x/up");
    fs::set_permissions(&source, Permissions::from_mode(0o755)).unwrap();
    tool("mkfifo", &[text(&source.join("fifo"))]);
    let cut = &archive(&["--no-recursion", ".", "fifo", "run"])[..3 * 512 + 5];
    unpack(cut).refuses(409, "file_error", "run");
    unpack(&archive(&["--transform", "s,^,up/,", "run"])).refuses(409, "file_error", "would leave");
    let left = sandbox.sh("cd /out; echo $(cat run x/run; stat -c %a x; ls -A x)");
    assert_eq!(left, "old old 755 run up");
}
