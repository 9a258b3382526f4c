//! A network of a test's own: a router, on which the test runs, and hosts that each have one link to it.

use std::process::{Child, Command};

use warmfork_tests::{Finish, eventually, tool};

pub const ROUTER: &str = "10.77.0.1";
const INSIDE: &str = "WARMFORK_TEST_IS_ISOLATED";

/// Runs the calling test again in a new network namespace, and there runs `test`.
pub fn isolated<F: FnOnce()>(test: F) {
    if std::env::var_os(INSIDE).is_some() {
        ip(&format!("address add {ROUTER}/32 dev lo"));
        ip("link set lo up");
        std::fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
        return test();
    }
    let name =
        std::any::type_name::<F>().trim_start_matches("fleet::").trim_end_matches("::{{closure}}");
    let namespaces = if rustix::process::geteuid().is_root() { "-n" } else { "-Urn" };
    let mut again = Command::new("unshare");
    again.arg(namespaces).arg(std::env::current_exe().unwrap()).args([
        "--exact",
        name,
        "--nocapture",
    ]);
    let output = again.env(INSIDE, "1").finish().ok();
    assert!(output.contains("1 passed"), "{output}");
}

fn ip(words: &str) {
    tool("ip", &words.split(' ').collect::<Vec<_>>());
}

/// Killed when dropped.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Host {
    holder: Process,
    pub address: String,
}

impl Host {
    pub fn new(number: usize) -> Self {
        let holder =
            Process(Command::new("unshare").args(["-n", "sleep", "3600"]).spawn().unwrap());
        let (pid, namespace) =
            (holder.0.id(), |of: &str| std::fs::read_link(format!("/proc/{of}/ns/net")).unwrap());
        eventually("it has its namespace", || namespace(&pid.to_string()) != namespace("self"));
        let host = Self { holder, address: format!("10.77.{number}.2") };
        ip(&format!("link add to{number} type veth peer name eth0 netns {pid}"));
        ip(&format!("address add 10.77.{number}.1/24 dev to{number}"));
        ip(&format!("link set to{number} up"));
        let inside = format!(
            "ip link set lo up; ip address add {}/24 dev eth0; ip link set eth0 up; ip route add default via 10.77.{number}.1",
            host.address
        );
        host.running(Command::new("sh").args(["-ec", &inside])).finish().ok();
        host
    }

    /// The same command, on this host.
    pub fn running(&self, command: &Command) -> Command {
        let mut there = Command::new("nsenter");
        there.args(["-n", "-t", &self.holder.0.id().to_string()]);
        there.arg(command.get_program()).args(command.get_args());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => there.env(name, value),
                None => there.env_remove(name),
            };
        }
        there
    }

    /// Its packets then vanish with no error, both ways, until this is called with false.
    pub fn set_cut_off(&self, is_cut_off: bool) {
        let link = self.address.split('.').nth(2).unwrap();
        let rules = format!(
            "table ip cut{link} {{ chain in {{ type filter hook prerouting priority 0; ip saddr {0} drop; ip daddr {0} drop; }}; }}",
            self.address
        );
        tool("nft", &[&if is_cut_off { rules } else { format!("delete table ip cut{link}") }]);
    }
}
