//! What makes a child its own: kernel entropy, the clock, its name and its machine id.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::time::{ClockId, Timespec, clock_settime};
use warmfork_protocol::Renewal;

use crate::boot::AGENT_DIR;

const RNDADDENTROPY: libc::c_ulong = 0x4008_5203;
const RNDRESEEDCRNG: libc::c_ulong = 0x5207;
const LOOPBACK_HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";

/// The kernel's `rand_pool_info`, with its buffer.
#[repr(C)]
struct EntropyCredit {
    bits: libc::c_int,
    length: libc::c_int,
    bytes: [u8; 32],
}

pub struct Identity {
    /// `None` where the kernel, with its entropy and its clock, is the host's.
    random: Option<File>,
    hostname: File,
    machine_id: File,
    hosts: File,
    image_hosts: String,
    sandbox_id: String,
}

impl Identity {
    /// Covers the image's identity files with the agent's own, as Docker does.
    pub fn new(has_own_kernel: bool) -> Result<Self> {
        let cover = |name| own_file(name, has_own_kernel);
        let image_hosts = fs::read_to_string("/etc/hosts").unwrap_or_default();
        let has_localhost = image_hosts.split_whitespace().any(|word| word == "localhost");
        Ok(Self {
            random: has_own_kernel.then(|| File::open("/dev/urandom")).transpose()?,
            hostname: cover("hostname")?,
            machine_id: cover("machine-id")?,
            hosts: cover("hosts")?,
            image_hosts: if has_localhost { "" } else { LOOPBACK_HOSTS }.to_owned() + &image_hosts,
            sandbox_id: String::new(),
        })
    }

    pub fn renew(&mut self, renewal: &Renewal) -> Result<()> {
        if let Some(random) = &self.random {
            set_clock(renewal.now)?;
            reseed_kernel(random, renewal.kernel_entropy).context("reseeding the kernel")?;
        }
        let name = &renewal.sandbox_id;
        rustix::system::sethostname(name.as_bytes()).context("setting the hostname")?;
        replace(&self.hostname, &format!("{name}\n")).context("writing /etc/hostname")?;
        replace(&self.machine_id, &format!("{}\n", renewal.machine_id))
            .context("writing /etc/machine-id")?;
        replace(&self.hosts, &self.hosts_naming(name)).context("writing /etc/hosts")?;
        self.sandbox_id.clone_from(name);
        Ok(())
    }

    /// The hosts file with our own line renewed, and any that the sandbox's code added.
    fn hosts_naming(&self, name: &str) -> String {
        let own_line = |name: &str| format!("127.0.1.1\t{name}\n");
        let mut current =
            vec![0; self.hosts.metadata().map_or(0, |file| file.len().min(1 << 20)) as _];
        let current = match self.hosts.read_exact_at(&mut current, 0) {
            Ok(()) if !current.is_empty() => String::from_utf8_lossy(&current),
            _ => self.image_hosts.as_str().into(),
        };
        own_line(name) + &current.replacen(&own_line(&self.sandbox_id), "", 1)
    }
}

fn reseed_kernel(random: &File, bytes: [u8; 32]) -> io::Result<()> {
    let credit = EntropyCredit { bits: 256, length: 32, bytes };
    // Adding entropy alone would leave the old key in use for up to a minute.
    for request in [RNDADDENTROPY, RNDRESEEDCRNG] {
        // SAFETY: the first reads a `rand_pool_info` of `length` bytes; the second reads nothing.
        if unsafe { libc::ioctl(random.as_raw_fd(), request, &credit) } != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

pub fn set_clock(now: Duration) -> Result<()> {
    clock_settime(ClockId::Realtime, Timespec::try_from(now)?).context("setting the clock")
}

/// A file of `/etc` that is the agent's to write.
pub fn own_file(name: &str, has_own_kernel: bool) -> Result<File> {
    if has_own_kernel { cover(name) } else { supplant(name) }
}

fn cover(name: &str) -> Result<File> {
    let (own, target) = (Path::new(AGENT_DIR).join(name), Path::new("/etc").join(name));
    let bind = || -> io::Result<File> {
        let file = OpenOptions::new().read(true).write(true).create_new(true).open(&own)?;
        fs::create_dir_all("/etc")?;
        if !target.is_file() {
            // It may be a link to something that only a full boot makes.
            let _ = fs::remove_file(&target);
            File::create(&target)?;
        }
        rustix::mount::mount_bind(&own, &target)?;
        Ok(file)
    };
    bind().with_context(|| format!("covering {}", target.display()))
}

/// For a root that is in memory already, and in which nothing can be mounted.
fn supplant(name: &str) -> Result<File> {
    let target = Path::new("/etc").join(name);
    let open = || {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).truncate(true);
        options.custom_flags(libc::O_NOFOLLOW).open(&target)
    };
    let replace_link = |_| fs::remove_file(&target).and_then(|()| open());
    open().or_else(replace_link).with_context(|| format!("writing {}", target.display()))
}

fn replace(file: &File, text: &str) -> io::Result<()> {
    file.write_all_at(text.as_bytes(), 0)?;
    if file.metadata()?.len() > text.len() as u64 {
        file.set_len(text.len() as u64)?;
    }
    Ok(())
}
