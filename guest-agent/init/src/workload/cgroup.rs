//! Control groups in the guest. All user code lives under one, which the agent stays out of, and
//! each job has its own, which no `setsid` escapes.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

use crate::process::Plumbing;

const CLONE_INTO_CGROUP: u64 = 1 << 33;
const ROOT: &str = "/sys/fs/cgroup";
const WORKLOAD: &str = "/sys/fs/cgroup/workload";
/// Kept from user code, so that the kernel can still serve the agent and its vsock.
const RESERVED_BYTES: u64 = 12 << 20;
/// Tidying costs nearly as much as a short command, whose reply should reach its caller first.
const TIDY_DELAY: Duration = Duration::from_millis(20);

/// All user code.
pub struct Workload {
    freeze: File,
    /// `None` on a kernel without the memory controller.
    memory_max: Option<File>,
    guest_limit: u64,
    current_limit: u64,
    jobs_made: u64,
    /// Groups that outlived their call, because a background job is still in them.
    lingering: Vec<PathBuf>,
    /// For the next job, which then waits for no `mkdir`.
    spare: Option<Job>,
    pub spare_plumbing: Option<Plumbing>,
    pub tidy_at: Option<Instant>,
}

impl Workload {
    pub fn new() -> Result<Self> {
        fs::create_dir(WORKLOAD).context("making the workload's cgroup")?;
        for parent in [ROOT, WORKLOAD] {
            let _ = fs::write(Path::new(parent).join("cgroup.subtree_control"), "+memory");
        }
        let open = |name: &str| OpenOptions::new().write(true).open(Path::new(WORKLOAD).join(name));
        let system = rustix::system::sysinfo();
        let free_bytes = system.freeram * u64::from(system.mem_unit);
        let mut workload = Self {
            freeze: open("cgroup.freeze").context("opening the cgroup freezer")?,
            memory_max: open("memory.max").ok(),
            guest_limit: free_bytes.saturating_sub(RESERVED_BYTES),
            current_limit: u64::MAX,
            jobs_made: 0,
            lingering: Vec::new(),
            spare: None,
            spare_plumbing: None,
            tidy_at: None,
        };
        workload.limit_memory(None)?;
        Ok(workload)
    }

    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        let state = if frozen { b"1" } else { b"0" };
        self.freeze.write_all_at(state, 0).context("writing to the cgroup freezer")
    }

    pub fn limit_memory(&mut self, bytes: Option<u64>) -> Result<()> {
        let limit = bytes.unwrap_or(u64::MAX).min(self.guest_limit);
        if let Some(file) = self.memory_max.as_ref().filter(|_| limit != self.current_limit) {
            file.write_all_at(limit.to_string().as_bytes(), 0).context("limiting memory")?;
            self.current_limit = limit;
        }
        Ok(())
    }

    pub fn limit_processes(&self, count: u64) -> Result<()> {
        fs::write(Path::new(ROOT).join("cgroup.subtree_control"), "+pids")
            .and_then(|()| fs::write(Path::new(WORKLOAD).join("pids.max"), count.to_string()))
            .context("limiting processes")
    }

    pub fn new_job(&mut self) -> io::Result<Job> {
        // User code can remove it.
        let spare = self.spare.take().filter(|job| job.cpu_stat.read_at(&mut [0], 0).is_ok());
        spare.map_or_else(|| self.make_job(), Ok)
    }

    fn make_job(&mut self) -> io::Result<Job> {
        self.jobs_made += 1;
        let path = Path::new(WORKLOAD).join(self.jobs_made.to_string());
        fs::create_dir(&path)?;
        Ok(Job {
            directory: File::open(&path)?,
            cpu_stat: File::open(path.join("cpu.stat"))?,
            path,
            #[cfg(target_arch = "x86_64")]
            loan: None,
        })
    }

    /// Has a job's group removed once it is empty.
    pub fn retire(&mut self, job: Job) {
        self.lingering.push(job.path);
        self.tidy_at.get_or_insert(Instant::now() + TIDY_DELAY);
    }

    pub fn tidy(&mut self) {
        self.tidy_at = None;
        self.sweep();
        self.spare = self.spare.take().or_else(|| self.make_job().ok());
        self.spare_plumbing = self.spare_plumbing.take().or_else(|| Plumbing::new().ok());
    }

    /// Returns whether any retired job is left.
    pub fn sweep(&mut self) -> bool {
        self.lingering.retain(|path| {
            fs::remove_dir(path).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
        });
        !self.lingering.is_empty()
    }
}

/// One command or interpreter, with all its descendants.
pub struct Job {
    path: PathBuf,
    directory: File,
    cpu_stat: File,
    #[cfg(target_arch = "x86_64")]
    loan: Option<super::shared_memory::Loan>,
}

impl Job {
    /// The child is born in the cgroup: moving it there would wait for RCU.
    fn clone_arguments(&self) -> libc::clone_args {
        // SAFETY: `clone_args` is plain data, for which zeros mean "not used".
        let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
        arguments.flags = CLONE_INTO_CGROUP;
        arguments.exit_signal = libc::SIGCHLD as u64;
        arguments.cgroup = self.directory.as_raw_fd() as u64;
        arguments
    }

    #[cfg(target_arch = "x86_64")]
    pub fn launch(&mut self, plan: crate::launch::Plan) -> io::Result<Pid> {
        let (pid, loan) = super::shared_memory::start(self.clone_arguments(), plan)?;
        self.loan = Some(loan);
        Ok(pid)
    }

    pub fn fork(&self) -> io::Result<Option<Pid>> {
        let arguments = self.clone_arguments();
        // SAFETY: the agent has one thread, so the child's copy of its memory is consistent.
        match unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) } {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                crate::quiet::use_every_cpu();
                Ok(None)
            }
            pid => Ok(Pid::from_raw(pid as i32)),
        }
    }

    pub fn cpu_time(&self) -> Duration {
        let mut text = [0; 64];
        let length = self.cpu_stat.read_at(&mut text, 0).unwrap_or(0);
        Duration::from_micros(counter(&String::from_utf8_lossy(&text[..length]), "usage_usec"))
    }

    pub fn ran_out_of_memory(&self) -> bool {
        counter(&self.read("memory.events"), "oom_kill") > 0
    }

    pub fn is_empty(&self) -> bool {
        counter(&self.read("cgroup.events"), "populated") == 0
    }

    pub fn kill(&self) {
        // Kernels before 5.14 have no `cgroup.kill`.
        if fs::write(self.path.join("cgroup.kill"), "1").is_err() {
            for pid in self.members() {
                let _ = kill_process(pid, Signal::KILL);
            }
        }
    }

    pub fn members(&self) -> impl Iterator<Item = Pid> {
        let text = self.read("cgroup.procs");
        let pids = text.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?));
        pids.collect::<Vec<_>>().into_iter()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path.join(name)).unwrap_or_default()
    }
}

fn counter(text: &str, name: &str) -> u64 {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    value.and_then(|value| value.parse().ok()).unwrap_or(0)
}
