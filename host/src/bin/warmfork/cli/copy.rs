//! `warmfork cp`.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ureq::SendBody;
use ureq::http::header::CONTENT_LENGTH;
use ureq::http::{Method, Request};

use super::client::{Daemon, escape};
use crate::rest::wire::FileInfo;

/// Below this a file's stated length may be made up, as in `/proc` and `/sys`.
const TRUSTED_LENGTH: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// A file or a folder: a path here, or ID:PATH in a sandbox
    source: String,
    /// Where it goes. A file goes into a folder that is there; a folder's contents go into this one
    target: String,
    /// Who acts in the sandbox
    #[arg(short, long)]
    user: Option<String>,
    #[command(flatten)]
    daemon: Daemon,
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let copied = match (in_sandbox(&self.source), in_sandbox(&self.target)) {
            (None, Some(target)) => self.upload(self.source.as_ref(), target),
            (Some(source), None) => self.download(source, self.target.as_ref()),
            _ => bail!(
                "write one of the two as ID:PATH, and start a local name that has `:` with ./"
            ),
        };
        copied.map(|()| 0).with_context(|| format!("cannot copy {}", self.source))
    }

    fn upload(&self, source: &Path, (id, path): (&str, &str)) -> Result<()> {
        let file = File::open(source)?;
        let metadata = file.metadata()?;
        if !metadata.is_dir() {
            let is_folder = path.ends_with('/') || self.is_folder((id, path)).unwrap_or(false);
            let name = source.file_name().filter(|_| is_folder).map(|name| name.to_string_lossy());
            let path = name.map_or(path.into(), |name| format!("{path}/{name}"));
            let mode = metadata.permissions().mode() & 0o7777;
            let request = Request::put(format!("{}&mode={mode:o}", self.route("", (id, &path))));
            // With no length it goes in chunks of 10 KiB, which cost the daemon far more.
            let request = match metadata.len() {
                ..TRUSTED_LENGTH => request.body(SendBody::from_owned_reader(file)),
                length => request
                    .header(CONTENT_LENGTH, length)
                    .body(SendBody::from_owned_reader(Exact(file.take(length)))),
            };
            return self.daemon.succeed(request?).map(drop);
        }
        let (mut reader, writer) = io::pipe()?;
        let source = source.to_owned();
        let packer = std::thread::spawn(move || {
            let mut builder = std::mem::ManuallyDrop::new(tar::Builder::new(&writer));
            builder.follow_symlinks(false);
            // After a failure it gets no end, so that the sandbox refuses it too.
            builder.append_dir_all("", source).and_then(|()| builder.finish())
        });
        let target = self.route("/archive", (id, path));
        let sent = self.daemon.open(Method::PUT, &target, SendBody::from_reader(&mut reader));
        drop(reader);
        match packer.join() {
            Ok(Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => sent.map(drop),
        }
    }

    fn download(&self, source: (&str, &str), target: &Path) -> Result<()> {
        if self.is_folder(source)? {
            let reply = self.daemon.open(Method::GET, &self.route("/archive", source), ())?;
            return unpack(reply.into_body().into_reader(), target);
        }
        let reply = self.daemon.open(Method::GET, &self.route("", source), ())?;
        let mode = reply.headers().get("Warmfork-Mode").and_then(|mode| mode.to_str().ok());
        let mode = mode.and_then(|mode| u32::from_str_radix(mode, 8).ok()).unwrap_or(0o644);
        let mut target = PathBuf::from(target);
        if target.is_dir() || self.target.ends_with('/') {
            fs::create_dir_all(&target)?;
            target.extend(Path::new(source.1).file_name());
        }
        let mut bytes = reply.into_body().into_reader();
        if fs::metadata(&target).is_ok_and(|it| !it.is_file()) {
            return Ok(io::copy(&mut bytes, &mut File::create(target)?).map(drop)?);
        }
        let mut draft = tempfile::NamedTempFile::new_in(target.with_file_name("."))?;
        io::copy(&mut bytes, &mut draft)?;
        draft.as_file().set_permissions(Permissions::from_mode(mode & 0o777))?;
        Ok(draft.persist(target).map(drop)?)
    }

    fn is_folder(&self, (id, path): (&str, &str)) -> Result<bool> {
        let stat = |path: &str| {
            self.daemon.send::<FileInfo>(Method::GET, &self.route("/stat", (id, path)), None)
        };
        let kind = stat(path)?.kind;
        Ok(kind == "folder" || kind == "link" && stat(&format!("{path}/")).is_ok())
    }

    fn route(&self, verb: &str, (id, path): (&str, &str)) -> String {
        let user = self.user.as_deref().map(|user| format!("&user={}", escape(user)));
        let (id, path, user) = (escape(id), escape(path), user.unwrap_or_default());
        format!("/v1/sandboxes/{id}/files{verb}?path={path}{user}")
    }
}

fn in_sandbox(text: &str) -> Option<(&str, &str)> {
    let (id, path) = text.split_once(':').filter(|(id, _)| !id.is_empty() && !id.contains('/'))?;
    Some((id, if path.is_empty() { "." } else { path }))
}

/// The archive is the guest's. The tar crate keeps each entry inside `folder`, and drops setuid bits.
fn unpack(bytes: impl Read, folder: &Path) -> Result<()> {
    let mut archive = tar::Archive::new(bytes);
    archive.unpack(folder)?;
    ensure!(io::copy(&mut archive.into_inner(), &mut io::sink())? > 0, "the archive ends early");
    Ok(())
}

/// Fails where a file ends before its length, which would otherwise be waited for without end.
struct Exact(io::Take<File>);

impl Read for Exact {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 => Err(io::Error::other("the file shrank while it was read")),
            count => Ok(count),
        }
    }
}
