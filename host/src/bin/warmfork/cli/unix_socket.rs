//! HTTP over a Unix socket, which ureq does not have by itself.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use ureq::Error;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport,
};

/// One whose every request goes to `path`. It has no time limits.
pub fn agent(config: Config, path: &Path) -> ureq::Agent {
    ureq::Agent::with_parts(config, Socket(path.into()), Socket(path.into()))
}

#[derive(Debug)]
struct Socket(PathBuf);

#[derive(Debug)]
struct Connection(UnixStream, LazyBuffers);

impl Resolver for Socket {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        let mut unused = self.empty();
        unused.push(([0, 0, 0, 0], 0).into());
        Ok(unused)
    }
}

impl Connector for Socket {
    type Out = Connection;

    fn connect(
        &self,
        details: &ConnectionDetails,
        _: Option<()>,
    ) -> Result<Option<Connection>, Error> {
        let config = details.config;
        let buffers = LazyBuffers::new(config.input_buffer_size(), config.output_buffer_size());
        Ok(Some(Connection(UnixStream::connect(&self.0)?, buffers)))
    }
}

impl Transport for Connection {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.1
    }

    fn transmit_output(&mut self, amount: usize, _: NextTimeout) -> Result<(), Error> {
        Ok(self.0.write_all(&self.1.output()[..amount])?)
    }

    fn await_input(&mut self, _: NextTimeout) -> Result<bool, Error> {
        let amount = loop {
            match self.0.read(self.1.input_append_buf()) {
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
                read => break read?,
            }
        };
        self.1.input_appended(amount);
        Ok(amount > 0)
    }

    /// A new connection costs less than finding out.
    fn is_open(&mut self) -> bool {
        false
    }
}
