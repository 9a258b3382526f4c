//! What a guest takes only while it needs it: kernel modules, and memory.

use serde_json::json;
use warmfork_tests::{Finish, Sandbox, assert_fields, eventually, scaled, scratch, size};

use crate::world::{World, text};

/// Prints `lower upper`.
const OVERLAY: &str = "mkdir -p /o/lower /o/upper /o/work /o/both; cd /o; echo lower > lower/file
    mount -t overlay -o lowerdir=/o/lower,upperdir=/o/upper,workdir=/o/work overlay both
    echo upper > both/file; echo $(cat lower/file upper/file)";

const OPEN_TUN: &str = "\
import fcntl, os, struct
tun, TUNSETIFF, IFF_TUN = os.open('/dev/net/tun', os.O_RDWR), 0x400454ca, 1
fcntl.ioctl(tun, TUNSETIFF, struct.pack('16sH22x', b'tun7', IFF_TUN))
os.path.exists('/sys/class/net/tun7')";

pub fn the_kernel_loads_what_containers_need(world: &World) {
    let sandbox = world.sandbox();
    let used = "grep -cE '^(overlay|veth|bridge|tun|tcp_diag) ' /proc/modules || :";
    assert_eq!(sandbox.sh(used), "0");

    assert_eq!(sandbox.sh(OVERLAY), "lower upper");
    sandbox.sh("ip link add veth0 type veth peer name veth1; ip link add br0 type bridge");
    assert_eq!(sandbox.sh("ip link set veth0 master br0; ls /sys/class/net/br0/brif"), "veth0");
    assert_eq!(sandbox.python(OPEN_TUN), "True");
    sandbox.sh("ss -tln");
    assert_eq!(sandbox.sh(used), "5");

    // The kernel asks for none of these by itself here.
    let modprobe = sandbox.sh("cat /proc/sys/kernel/modprobe");
    sandbox.sh(&format!("{modprobe} -a br_netfilter nft-chain-2-nat ipt_MASQUERADE fuse veth"));
    sandbox.sh("cd /sys/module; ls -d br_netfilter nf_tables nf_conntrack xt_MASQUERADE /dev/fuse");
    let unknown = sandbox.exec(&[&modprobe, "no_such"]);
    assert_fields!(unknown, {"exit_code": 2});
    assert!(unknown["stderr"].as_str().unwrap().contains("no kernel module no_such"), "{unknown}");

    let tag = sandbox.branch();
    let child = world.daemon().fork(&tag);
    assert_eq!(child.sh("ip link add dummy7 type dummy; cat /o/both/file"), "upper");
    world.delete_snapshots(&[&tag]);
}

/// crun's own default of a container, on an overlay of the guest's root.
const START_CONTAINER: &str = r#"mkdir -p /box/rootfs /dev/shm/upper /dev/shm/work; cd /box
    mount -t overlay -o lowerdir=/,upperdir=/dev/shm/upper,workdir=/dev/shm/work overlay rootfs
    crun spec
    jq '.root.readonly = false | .hostname = "inner" | .process.terminal = false
        | .process.args = ["sleep", "6000"]' config.json > ours.json
    crun run --detach --config ours.json box < /dev/null > log 2>&1 || { cat log; exit 1; }"#;

pub fn a_container_runs_in_a_guest_and_in_its_branch(world: &World) {
    let inside = |sandbox: &Sandbox, script| sandbox.sh(&format!("crun exec box sh -c '{script}'"));
    let facts = "echo $(uname -n) $(cat /proc/1/comm /mark) $(ls /sys/class/net)";
    let sandbox = world.daemon().fork(&world.small());
    sandbox.sh(START_CONTAINER);
    inside(&sandbox, "echo kept > /mark");
    assert_eq!(inside(&sandbox, facts), "inner sleep kept lo");
    sandbox.sh("test ! -e /mark");

    let tag = sandbox.branch();
    assert_eq!(inside(&world.daemon().fork(&tag), facts), "inner sleep kept lo");
    world.delete_snapshots(&[&tag]);
}

pub fn modules_travel_in_a_pack_of_any_image(world: &World) {
    world.in_workshop(|shop| {
        let (tag, folder) = (shop.busybox(), scratch());
        let [pack, data, cache] = ["a.pack", "data", "cache"].map(|name| folder.path().join(name));
        shop.command(&["pack", &tag, "-o", text(&pack)]).finish().ok();
        let elsewhere = |arguments: &[&str]| {
            shop.command_in(&data, arguments).env("WARMFORK_CACHE_DIR", &cache).finish().ok()
        };
        elsewhere(&["unpack", text(&pack)]);
        assert_eq!(elsewhere(&["run", "--tag", &tag, "--", "sh", "-ec", OVERLAY]), "lower upper\n");
    });
}

/// What its monitor shares with nobody.
fn private_mib(sandbox: &Sandbox) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", sandbox.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

/// Returns once the host has most of it back.
#[track_caller]
fn use_and_free(sandbox: &Sandbox, mib: u64) {
    let before = private_mib(sandbox);
    let code = format!(
        "import mmap; used = mmap.mmap(-1, {mib} << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)\n\
         used[::4096] = b'x' * ({mib} << 8)"
    );
    let reply = sandbox.post("eval", json!({"code": code, "timeout_secs": scaled(170)}));
    assert_fields!(reply.json(200), {"error": null});
    let peak = private_mib(sandbox);
    assert!(peak >= before + mib * 3 / 4, "from {before} to {peak} MiB");
    sandbox.python("used.close()");
    // Free pages between others that are in use are not reported.
    let most = before + mib / 8 + 32;
    let fallen = format!("{peak} MiB fall to {most}");
    eventually(&fallen, || private_mib(sandbox) <= most);
}

pub fn freed_memory_goes_back_to_the_host(world: &World) {
    let ((count, mib), roomy) = (size((2, 128), (10, 1024)), size(None, Some(world.tag("roomy"))));
    if let Some(tag) = &roomy {
        world.warmfork(&["build", "--tag", tag, "--memory", "1536", "--vcpus", "1"]).finish().ok();
    }
    let tag = roomy.clone().unwrap_or_else(|| world.python());
    let children = world.daemon().fork_many(&tag, count);
    children.iter().for_each(|child| use_and_free(child, mib));
    children.iter().for_each(|child| assert_eq!(child.python("int(np.arange(9).sum())"), "36"));
    roomy.inspect(|tag| world.delete_snapshots(&[tag]));
}

/// How many reports the guest has made, now and after time for two rounds of them.
const COUNT_REPORTS: &str = "\
import os, time
[device] = [name for name in os.listdir('/sys/bus/virtio/drivers/virtio_balloon') if name.startswith('virtio')]
def reports():
    [words] = [line.split() for line in open('/proc/interrupts') if line.split()[-1] == device]
    return sum(map(int, words[1:1 + os.cpu_count()]))
[reports(), time.sleep(5) or reports()]";

pub fn a_fresh_child_has_little_to_report(world: &World) {
    let counts = world.sandbox().python(COUNT_REPORTS);
    let [at_first, later]: [u32; 2] = serde_json::from_str(&counts).unwrap();
    // All its free memory takes four.
    assert!(at_first > 0 && later <= at_first + 2, "{counts}");
}

/// `keep` takes pages that were free, and fills half of them with zeros.
const KEEP: &str = "\
kept = []
def words(number): return np.arange(1 << 19) + number
def keep(): kept.append((words(len(kept)), np.full(1 << 19, 0)))
def intact(): return sum(bool((some == words(at)).all() and not zeros.any()) for at, (some, zeros) in enumerate(kept))
keep()";

pub fn a_branch_after_freeing_and_refilling_reads_back(world: &World) {
    let refill = |sandbox: &Sandbox| {
        use_and_free(sandbox, 96);
        sandbox.python("keep()");
        sandbox.branch()
    };
    let fork_with = |tag: &str, kept: &str| {
        let child = world.daemon().fork(tag);
        assert_eq!(child.python("intact()"), kept, "in a child of {tag}");
        child
    };
    let source = world.sandbox();
    source.python(KEEP);
    let first = refill(&source);
    assert_eq!(source.python("intact()"), "2");
    if world.engine == "builtin" {
        let changed = world.info(&first)["memory_changed_bytes"].as_u64().unwrap();
        assert!(changed < 80 << 20, "it holds the freed pages too: {changed} bytes");
    }

    // Again over layers, and then over pages that come through userfaultfd.
    let (second, compressed) = (refill(&fork_with(&first, "2")), world.tag("refilled"));
    world.warmfork(&["compact", &second, &compressed, "--compress"]).finish().ok();
    let third = refill(&fork_with(&compressed, "3"));
    fork_with(&third, "4");
    world.delete_snapshots(&[&third, &compressed, &second, &first]);
}
