//! What a guest takes only while it needs it.

use warmfork_tests::{Finish, assert_fields, scratch};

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
