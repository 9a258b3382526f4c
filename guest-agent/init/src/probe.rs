//! A ready check by port or by HTTP, which needs no program in the image.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, TcpStream};

use crate::process::Process;
use crate::workload::Workload;

const MAX_STATUS_LINE_BYTES: u64 = 256;

/// A process, so that a server that never answers stalls nothing else. It prints why it failed.
pub fn start(port: u16, http_target: Option<&str>, workload: &mut Workload) -> io::Result<Process> {
    Process::fork("the ready check", workload, |[_, stderr]| {
        let Err(error) = check(port, http_target) else { return Ok(0) };
        rustix::io::write(stderr, error.to_string().as_bytes())?;
        Ok(1)
    })
}

fn check(port: u16, http_target: Option<&str>) -> io::Result<()> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))
        .or_else(|error| TcpStream::connect((Ipv6Addr::LOCALHOST, port)).map_err(|_| error))?;
    let Some(target) = http_target else { return Ok(()) };
    let request =
        format!("GET {target} HTTP/1.1\r\nHost: localhost:{port}\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes())?;
    let mut line = Vec::new();
    BufReader::new(stream.take(MAX_STATUS_LINE_BYTES)).read_until(b'\n', &mut line)?;
    let line = String::from_utf8_lossy(&line);
    let status = line.strip_prefix("HTTP/").and_then(|rest| rest.split_whitespace().nth(1));
    match status.and_then(|status| status.parse().ok()) {
        Some(200..400) => Ok(()),
        _ => Err(io::Error::other(format!("the server answered {:?}", line.trim_end()))),
    }
}
