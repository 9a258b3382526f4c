//! The system calls that a parent and its sandboxes may not make.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// Newer calls, and those of another ABI, fail as unknown.
const NEWEST: c_long = SYS_futex_waitv;
/// These fail as unknown too, which is what makes libraries fall back on older calls.
const NEVER: &[c_long] = &[
    // The kernel's widest interfaces.
    SYS_bpf,
    SYS_io_uring_enter,
    SYS_io_uring_register,
    SYS_io_uring_setup,
    SYS_perf_event_open,
    SYS_userfaultfd,
    SYS_fanotify_init,
    SYS_name_to_handle_at,
    SYS_open_by_handle_at,
    SYS_fsconfig,
    SYS_fsmount,
    SYS_fsopen,
    SYS_fspick,
    SYS_move_mount,
    SYS_open_tree,
    // What no namespace divides.
    SYS_add_key,
    SYS_keyctl,
    SYS_request_key,
    SYS_syslog,
    SYS_acct,
    SYS_quotactl,
    SYS_quotactl_fd,
    SYS_init_module,
    SYS_finit_module,
    SYS_delete_module,
    SYS_kexec_load,
    SYS_reboot,
    SYS_swapon,
    SYS_swapoff,
    SYS_vhangup,
    // Other processes' insides.
    SYS_ptrace,
    SYS_process_vm_readv,
    SYS_process_vm_writev,
    SYS_process_madvise,
    SYS_pidfd_getfd,
    SYS_kcmp,
    // Memory that belongs to no process, and so would escape the limit.
    SYS_memfd_create,
    SYS_memfd_secret,
    SYS_shmget,
    SYS_msgget,
    SYS_semget,
    // A filter cannot see its flags.
    SYS_clone3,
    #[cfg(target_arch = "x86_64")]
    SYS_modify_ldt,
];
/// What only a parent needs.
const NOT_IN_A_SANDBOX: [c_long; 7] =
    [SYS_chroot, SYS_mount, SYS_mount_setattr, SYS_pivot_root, SYS_setns, SYS_umount2, SYS_unshare];
/// Those that a network namespace confines. `AF_VSOCK`, for one, is not among them.
const SOCKET_FAMILIES: [c_int; 3] = [AF_UNIX, AF_INET, AF_INET6];

pub struct Filters {
    /// Inherited by every sandbox, which so pays nothing for its length.
    pub parent: BpfProgram,
    /// Added in each sandbox.
    pub sandbox: BpfProgram,
}

impl Filters {
    pub fn compile() -> Result<Self> {
        let is = |index, value: c_int| condition(index, SeccompCmpOp::Eq, value);
        let known = (0..=NEWEST).filter(|call| !NEVER.contains(call));
        let mut allowed: BTreeMap<_, _> = known.map(|call| (call, Vec::new())).collect();
        let mut sockets = vec![SeccompRule::new(vec![is(0, AF_NETLINK)?, is(2, NETLINK_ROUTE)?])?];
        for family in SOCKET_FAMILIES {
            sockets.push(SeccompRule::new(vec![is(0, family)?])?);
        }
        allowed.extend([(SYS_socket, sockets.clone()), (SYS_socketpair, sockets)]);

        let mut denied: BTreeMap<_, _> = NOT_IN_A_SANDBOX.map(|call| (call, Vec::new())).into();
        // Every other namespace takes a capability, which only a new user namespace would give.
        let new_user = condition(0, SeccompCmpOp::MaskedEq(CLONE_NEWUSER as u64), CLONE_NEWUSER)?;
        denied.insert(SYS_clone, vec![SeccompRule::new(vec![new_user])?]);
        // Its pages stay when no process shows them, and so would escape the limit.
        let shared = MAP_SHARED | MAP_ANONYMOUS;
        let is_unnamed = condition(3, SeccompCmpOp::MaskedEq(shared as u64), shared)?;
        denied.insert(SYS_mmap, vec![SeccompRule::new(vec![is_unnamed])?]);
        // Code that starved its agent would seem to be lost by our doing.
        denied.insert(SYS_prlimit64, vec![SeccompRule::new(vec![is(0, 1)?])?]);

        let (allow, fail) = (SeccompAction::Allow, |errno| SeccompAction::Errno(errno as u32));
        let machine = std::env::consts::ARCH.try_into()?;
        Ok(Self {
            parent: SeccompFilter::new(allowed, fail(ENOSYS), allow.clone(), machine)?
                .try_into()?,
            sandbox: SeccompFilter::new(denied, allow, fail(EPERM), machine)?.try_into()?,
        })
    }
}

fn condition(index: u8, operator: SeccompCmpOp, value: c_int) -> Result<SeccompCondition> {
    Ok(SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, value as u64)?)
}
