//! The modules that a guest loads only when it needs them: those that containers and volumes use.
//!
//! They stay in its initramfs, as compressed as they came. So they need nothing of the image,
//! travel with the snapshot's memory, and are pages that every child shares and none has to touch.
//!
//! Beside them the agent finds `index`. Each line of it is a module's name or alias, with `_` for
//! `-`, and then the files to load, in order. A module that is built in has none.

use std::collections::HashMap;
use std::{fmt, fs};

use super::modules::{Info, ModuleFolder};
use crate::Initramfs;
use crate::error::{During, Error};

const FOLDER: &str = "on-demand";
/// They take a guest's memory. Modules with debug information would leave a small one none.
const MAX_BYTES: u64 = 16 << 20;

/// A last `*` stands for anything. Those that a kernel lacks are left out.
const WANTED: &str = "
    overlay fuse loop nbd squashfs binfmt_misc crc32c*
    tun veth bridge br_netfilter dummy macvlan ipvlan vxlan
    inet_diag tcp_diag udp_diag unix_diag netlink_diag
    nf_tables nft_* nf_conntrack nf_conntrack_netlink nf_nat nf_log_syslog
    ip_tables iptable_* ipt_REJECT ip6_tables ip6table_* ip6t_REJECT xt_*
    ip_set ip_set_hash_ip ip_set_hash_net ip_vs_rr xfrm_user
    sch_ingress sch_htb sch_tbf sch_netem cls_bpf cls_cgroup cls_u32 act_mirred";

/// A kernel's modules for loading on demand, as an initramfs of their own. The default has none.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct OnDemand(pub(super) Vec<u8>);

impl fmt::Debug for OnDemand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

impl OnDemand {
    pub(super) fn gather(folder: &ModuleFolder) -> Result<Self, Error> {
        let wanted: Vec<_> =
            folder.files.keys().map(String::as_str).filter(|name| is_wanted(name)).collect();
        let mut index: String = folder.built_in.iter().map(|name| format!("{name}\n")).collect();
        let mut archive = Initramfs::new();
        archive.directory(FOLDER);
        let mut load_orders: HashMap<&str, Vec<&str>> = HashMap::new();
        let (modules, mut total) = (folder.load(&wanted)?, 0);
        for module in &modules {
            let path = &folder.files[&module.name];
            let stored = fs::read(path).during("read", path)?;
            total += stored.len() as u64;
            if total > MAX_BYTES {
                return Ok(Self::default());
            }
            archive.file(&format!("{FOLDER}/{}", module.name), 0o644, &stored);

            let info = Info::of(&module.bytes).expect("its dependencies were read from this");
            let needs = info.dependencies().flat_map(|name| load_orders.get(&*spelt(name)));
            let mut order = Vec::new();
            for file in needs.flatten().copied().chain([&*module.name]) {
                if !order.contains(&file) {
                    order.push(file);
                }
            }
            for name in info.aliases().chain([&*module.name]).filter(|name| !name.contains(' ')) {
                index += &format!("{} {}\n", spelt(name), order.join(" "));
            }
            load_orders.insert(&module.name, order);
        }
        Ok(Self(archive.file(&format!("{FOLDER}/index"), 0o644, index.as_bytes()).finish()))
    }
}

fn is_wanted(name: &str) -> bool {
    let matches = |pattern: &str| match pattern.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name == pattern,
    };
    WANTED.split_whitespace().any(matches)
}

fn spelt(name: &str) -> String {
    name.replace('-', "_")
}
