//! A real registry on loopback, Debian's `docker-registry`, and a proxy that makes it unreliable.
//!
//! Other crates' tests include this file with `#[path]`, so it needs only `std` and `tempfile`.

#![allow(dead_code, reason = "each test program uses a part")]

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

/// Stops when dropped.
pub struct Registry {
    process: Child,
    address: String,
    dir: TempDir,
    marks: AtomicUsize,
}

impl Registry {
    pub fn start() -> Self {
        Self::with_settings(&[])
    }

    pub fn with_password(user: &str, password: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let hashed = Command::new("htpasswd").args(["-nbB", "-C4", user, password]).output();
        let file = dir.path().join("htpasswd");
        fs::write(&file, hashed.expect("install apache2-utils").stdout).unwrap();
        let path = ("AUTH_HTPASSWD_PATH", file.to_str().unwrap());
        Self::start_in(dir, &[("AUTH_HTPASSWD_REALM", "test"), path])
    }

    /// Each setting is one of the registry's variables, without `REGISTRY_`.
    pub fn with_settings(settings: &[(&str, &str)]) -> Self {
        Self::start_in(tempfile::tempdir().unwrap(), settings)
    }

    fn start_in(dir: TempDir, settings: &[(&str, &str)]) -> Self {
        let path = |name| dir.path().join(name);
        let config = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {:?}}}}}\n\
             http: {{addr: '127.0.0.1:0', secret: test, relativeurls: true}}\n\
             validation: {{disabled: true}}\n",
            path("storage")
        );
        fs::write(path("config.yml"), config).unwrap();
        let process = Command::new("docker-registry")
            .arg("serve")
            .arg(path("config.yml"))
            .envs(settings.iter().map(|(name, value)| (format!("REGISTRY_{name}"), value)))
            .stdout(File::create(path("access.log")).unwrap())
            .stderr(File::create(path("messages.log")).unwrap())
            .spawn()
            .expect("install docker-registry");
        let mut registry = Self { process, address: String::new(), dir, marks: 0.into() };
        let log = registry.wait_for("messages.log", "listening on ");
        let rest = log.split_once("listening on ").unwrap().1;
        registry.address = rest.split(['"', ',']).next().unwrap().into();
        registry
    }

    /// `127.0.0.1:PORT`
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Every request answered so far, as `GET /v2/name/blobs/sha256:... 200`. Not for TLS.
    pub fn requests(&self) -> Vec<String> {
        // A request is logged after its answer, so wait until a later one shows.
        let mark = format!("/mark-{}-", self.marks.fetch_add(1, Ordering::SeqCst));
        let mut stream = TcpStream::connect(&self.address).unwrap();
        write!(stream, "GET {mark} HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_end(&mut Vec::new()).unwrap();
        let log = self.wait_for("access.log", &mark);
        let summary = |line: &str| {
            let words: Vec<_> = line.split_once('"')?.1.split(' ').collect();
            Some(format!("{} {} {}", words.first()?, words.get(1)?, words.get(3)?))
        };
        log.lines().filter(|line| !line.contains("/mark-")).filter_map(summary).collect()
    }

    /// Where the registry keeps a blob or a manifest, for a test to damage it.
    pub fn blob_path(&self, digest: &str) -> PathBuf {
        let hex = digest.trim_start_matches("sha256:");
        self.dir
            .path()
            .join(format!("storage/docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }

    /// Writes a `config.json` into `dir`, for `DOCKER_CONFIG`.
    pub fn write_login(&self, dir: &Path, user: &str, password: &str) {
        let login = format!(r#"{{"username": {user:?}, "password": {password:?}}}"#);
        let config = format!(r#"{{"auths": {{{:?}: {login}}}}}"#, self.address);
        fs::write(dir.join("config.json"), config).unwrap();
    }

    fn wait_for(&self, log: &str, text: &str) -> String {
        let read = |log| fs::read_to_string(self.dir.path().join(log)).unwrap();
        let deadline = Instant::now() + Duration::from_secs(60);
        while !read(log).contains(text) {
            assert!(
                Instant::now() < deadline,
                "no {text:?} from the registry: {}",
                read("messages.log")
            );
            thread::sleep(Duration::from_millis(5));
        }
        read(log)
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// What a [`Proxy`] does to one request.
#[derive(Debug, Clone)]
pub enum Fault {
    /// Passes this many bytes of the answer, its head included, and hangs up.
    CutAfter(u64),
    /// Passes this many bytes of the answer, and is then silent until the client hangs up or
    /// [`Proxy::heal`] is called.
    StallAfter(u64),
    /// Answers 503.
    Unavailable,
    /// Answers with this status and these header lines, such as `"429 Wait\r\nRetry-After: 0"`.
    Answer(String),
}

/// Passes plain HTTP on to a server, one request to a connection, until the process ends.
pub struct Proxy {
    address: String,
    state: Arc<Mutex<ProxyState>>,
}

#[derive(Default)]
struct ProxyState {
    faults: VecDeque<(String, Fault)>,
    heads: Vec<String>,
    stalled: Vec<TcpStream>,
}

impl Proxy {
    pub fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let state = Arc::<Mutex<ProxyState>>::default();
        let (server, shared) = (server.to_owned(), state.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (server, state) = (server.clone(), shared.clone());
                thread::spawn(move || {
                    let _ = relay(&client, &server, &state);
                    client.shutdown(Shutdown::Both)
                });
            }
        });
        Self { address, state }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Spoils the next `times` requests whose first line holds `pattern`.
    pub fn fail(&self, pattern: &str, times: usize, fault: Fault) {
        let faults = std::iter::repeat_n((pattern.to_owned(), fault), times);
        self.state.lock().unwrap().faults.extend(faults);
    }

    /// Forgets the faults that are left, and hangs up on stalled requests.
    pub fn heal(&self) {
        let mut state = self.state.lock().unwrap();
        state.faults.clear();
        for client in state.stalled.drain(..) {
            let _ = client.shutdown(Shutdown::Both);
        }
    }

    /// The first line and the headers of every request so far.
    pub fn heads(&self) -> Vec<String> {
        self.state.lock().unwrap().heads.clone()
    }
}

/// Reads up to the empty line, and no further. Fails at once on TLS.
pub fn read_head(mut stream: &TcpStream) -> std::io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        if head.is_empty() && !byte[0].is_ascii_uppercase() {
            return Err(std::io::ErrorKind::InvalidData.into());
        }
        head.push(byte[0].into());
    }
    Ok(head)
}

fn relay(mut client: &TcpStream, server: &str, state: &Mutex<ProxyState>) -> std::io::Result<()> {
    let head = read_head(client)?;
    let (first_line, headers) = head.split_once("\r\n").unwrap();
    let fault = {
        let mut state = state.lock().unwrap();
        state.heads.push(head.clone());
        let found = state.faults.iter().position(|(pattern, _)| first_line.contains(pattern));
        let fault = found.and_then(|index| state.faults.remove(index)).map(|(_, fault)| fault);
        if matches!(fault, Some(Fault::StallAfter(_))) {
            state.stalled.push(client.try_clone()?);
        }
        fault
    };
    let mut answer = |status: &str| {
        write!(client, "HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")?;
        // Closing on an unread body would reset the connection before the answer is read.
        std::io::copy(&mut client, &mut std::io::sink()).map(drop)
    };
    let limit = match &fault {
        Some(Fault::Unavailable) => return answer("503 Service Unavailable"),
        Some(Fault::Answer(status)) => return answer(status),
        Some(Fault::CutAfter(bytes) | Fault::StallAfter(bytes)) => *bytes,
        None => u64::MAX,
    };
    let mut upstream = TcpStream::connect(server)?;
    write!(upstream, "{first_line}\r\nConnection: close\r\n{headers}")?;
    let (mut from, mut to) = (client.try_clone()?, upstream.try_clone()?);
    let upload = thread::spawn(move || std::io::copy(&mut from, &mut to));
    std::io::copy(&mut upstream.take(limit), &mut client)?;
    if matches!(fault, Some(Fault::StallAfter(_))) {
        let _ = upload.join();
    }
    Ok(())
}
