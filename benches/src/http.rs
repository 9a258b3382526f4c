//! Just enough HTTP/1.1 for JSON calls, at one write and as a rule one read each: the client
//! shares the lab's one CPU with what it measures.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

const MAX_BODY_BYTES: usize = 16 << 20;

pub struct Connection {
    stream: BufReader<TcpStream>,
    address: SocketAddr,
}

#[derive(Debug, PartialEq)]
pub struct Reply {
    pub status: u16,
    pub body: Vec<u8>,
}

impl Connection {
    pub fn open(address: SocketAddr, timeout: Duration) -> Result<Self> {
        let stream =
            TcpStream::connect(address).with_context(|| format!("connect to {address}"))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeout))?;
        Ok(Self { stream: BufReader::new(stream), address })
    }

    pub fn send(&mut self, method: &str, path: &str, body: &str) -> Result<Reply> {
        let request = format!(
            "{method} {path} HTTP/1.1\r\nHost: {}\r\nContent-Type: application/json\r\n\
             Content-Length: {}\r\n\r\n{body}",
            self.address,
            body.len()
        );
        self.stream.get_mut().write_all(request.as_bytes())?;
        read_reply(&mut self.stream)
    }
}

fn read_reply(stream: &mut impl BufRead) -> Result<Reply> {
    let mut next_line = || {
        let mut line = String::new();
        ensure!(stream.read_line(&mut line)? > 0, "the server closed the connection");
        Ok(line.trim_end().to_ascii_lowercase())
    };
    let status = next_line()?.split(' ').nth(1).and_then(|code| code.parse().ok());
    let status = status.context("the reply is not HTTP")?;
    let mut length = (status == 204).then_some(0);
    while let Some((name, value)) = next_line()?.split_once(':') {
        if name == "content-length" {
            length = Some(value.trim().parse()?);
        }
    }
    let length: usize = length.context("the reply has no Content-Length")?;
    ensure!(length <= MAX_BODY_BYTES, "the reply has {length} bytes");
    let mut body = vec![0; length];
    Read::read_exact(stream, &mut body)?;
    Ok(Reply { status, body })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_on_one_connection_are_kept_apart() {
        let mut stream = &b"HTTP/1.1 201 Created\r\nContent-Length: 2\r\n\r\n[]\
                            HTTP/1.1 204 No Content\r\ndate: now\r\n\r\n\
                            HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\ncut"[..];
        assert_eq!(read_reply(&mut stream).unwrap(), Reply { status: 201, body: b"[]".into() });
        assert_eq!(read_reply(&mut stream).unwrap(), Reply { status: 204, body: Vec::new() });
        assert!(read_reply(&mut stream).is_err());
    }
}
