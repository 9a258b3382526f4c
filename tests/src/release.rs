//! A local server with an archive laid out like a Firecracker release.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;

use crate::{scratch, tool};

pub struct Release {
    pub url: String,
    pub sha256: String,
}

impl Release {
    /// Serves an archive in which `executable` is Firecracker.
    pub fn serve(executable: &Path) -> Self {
        let folder = scratch();
        let (root, archive) = (folder.path().to_str().unwrap(), folder.path().join("release.tgz"));
        let inner = folder.path().join("release-v1.16.1-x86_64");
        std::fs::create_dir(&inner).unwrap();
        std::fs::write(inner.join("jailer-v1.16.1-x86_64"), "not this one").unwrap();
        std::fs::copy(executable, inner.join("firecracker-v1.16.1-x86_64")).unwrap();
        let archive = archive.to_str().unwrap();
        tool("tar", &["-C", root, "-I", "gzip -1", "-cf", archive, "release-v1.16.1-x86_64"]);
        let sha256 = tool("sha256sum", &[archive])[..64].to_owned();
        let bytes = std::fs::read(archive).unwrap();

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/firecracker.tgz", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
                let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", bytes.len());
                let _ = stream.write_all(&[head.as_bytes(), &bytes].concat());
            }
        });
        Self { url, sha256 }
    }
}
