//! The real default kernel, and kernels that a user brings. The first run needs the Debian mirror.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use warmfork_rootfs::{Cache, ErrorKind, Initramfs, Kernel, Module, UnpackedKernel};

fn cached() -> (Cache, Kernel, UnpackedKernel) {
    let cache = Cache::at(Cache::default_dir().unwrap());
    let kernel = cache.default_kernel(&|_| {}).unwrap();
    let unpacked = cache.distribution_kernel("linux-image-6.12-cloud-amd64", &|_| {}).unwrap();
    (cache, kernel, unpacked)
}

fn names(modules: &[Module]) -> Vec<&str> {
    modules.iter().map(|module| module.name.as_str()).collect()
}

fn filter(command: &str, input: &[u8]) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    let mut shell = Command::new("sh");
    let output = shell.args(["-c", command]).stdin(File::open(&file).unwrap()).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

#[test]
fn the_default_kernel_has_its_drivers_in_load_order() {
    let (cache, kernel, _) = cached();
    assert!(cache.status().kernel_cached && kernel.release.starts_with("6.12."));
    let transport = "vmw_vsock_virtio_transport";
    assert_eq!(
        names(&kernel.modules),
        [
            "virtio_mmio",
            "virtio_blk",
            "vsock",
            &format!("{transport}_common"),
            transport,
            "virtio_balloon"
        ]
    );
    assert!(kernel.modules.iter().all(|module| module.bytes.starts_with(b"\x7fELF")));
}

#[test]
fn built_in_modules_are_skipped_and_unknown_ones_named() {
    let (.., unpacked) = cached();
    let modules = unpacked.modules(&["ext4", "virtio-net", "failover"]).unwrap();
    assert_eq!(names(&modules), ["failover", "net_failover", "virtio_net"]);
    assert!(unpacked.modules(&["no_such"]).unwrap_err().to_string().contains("no_such"));
}

#[test]
fn a_users_kernel_gets_the_modules_of_its_release() {
    let (cache, default, unpacked) = cached();
    for path in [&default.elf, &unpacked.bzimage] {
        let kernel = cache.kernel_from(path).unwrap();
        assert_eq!((&kernel.release, &kernel.modules), (&default.release, &default.modules));
        assert_eq!(kernel.on_demand, default.on_demand);
        assert!(fs::read(kernel.elf).unwrap() == fs::read(&default.elf).unwrap());
    }
}

/// The default kernel's ELF header and first segment, cut to 64 KiB so that it compresses quickly.
fn small_elf() -> Vec<u8> {
    let mut elf = fs::read(cached().1.elf).unwrap();
    let code = elf[2 << 20..][..64 << 10].to_vec();
    elf.truncate(64 + 56);
    elf[0x28..0x30].fill(0); // no section headers
    elf[0x38] = 1; // one segment,
    elf[64 + 8..][..8].fill(0); // at offset 0,
    elf[64 + 32..][..8].copy_from_slice(&(code.len() as u64).to_le_bytes()); // of this size
    [elf, code].concat()
}

#[test]
fn every_usual_compression_of_a_bzimage_is_read() {
    let dir = tempfile::tempdir().unwrap();
    let (elf, path) = (small_elf(), dir.path().join("bzImage"));
    // As the kernel's build runs them.
    for compressor in ["gzip -9", "xz --check=crc32 --x86 --lzma2=dict=32MiB", "lz4 -l -9"] {
        let payload = [filter(compressor, &elf), (elf.len() as u32).to_le_bytes().into()].concat();
        let mut setup = vec![0; 1024];
        setup[0x1f1] = 1;
        setup[0x202..0x206].copy_from_slice(b"HdrS");
        setup[0x20f] = 1;
        setup[0x300..0x30b].copy_from_slice(b"0.1.2-mine ");
        setup[0x24c..0x250].copy_from_slice(&(payload.len() as u32).to_le_bytes());
        fs::write(&path, [setup, payload].concat()).unwrap();

        let kernel = Cache::at(dir.path().join("cache")).kernel_from(&path).unwrap();
        assert_eq!((kernel.release.as_str(), kernel.modules.len()), ("0.1.2-mine", 0));
        assert!(fs::read(kernel.elf).unwrap() == elf, "{compressor}");
    }
}

#[test]
fn what_is_no_kernel_is_refused() {
    let (_, default, unpacked) = cached();
    let dir = tempfile::tempdir().unwrap();
    let cache = Cache::at(dir.path().join("cache"));
    let cut = |from: &Path| {
        let to = dir.path().join(from.file_name().unwrap());
        fs::write(&to, &fs::read(from).unwrap()[..1 << 20]).unwrap();
        to
    };
    for (path, cause) in [
        (cut(&default.elf), "truncated"),
        (cut(&unpacked.bzimage), "truncated"),
        ("/bin/sh".into(), "no kernel"),
        ("Cargo.toml".into(), "neither"),
        (dir.path().into(), "not a regular file"),
        (dir.path().join("absent"), "No such file"),
    ] {
        let error = cache.kernel_from(&path).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::BadInput);
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert_eq!(cache.distribution_kernel("bash", &|_| {}).unwrap_err().kind(), ErrorKind::BadInput);
}

#[test]
fn cpio_reads_the_initramfs() {
    let (_, kernel, _) = cached();
    let archive = kernel.initramfs(b"odd");
    assert_eq!(filter("cpio -i --to-stdout init", &archive), b"odd");
    assert!(filter("cpio -i --to-stdout modules/02-vsock.ko", &archive) == kernel.modules[2].bytes);
    let listing = |archive| {
        let columns = String::from_utf8(filter("cpio -tvn", archive)).unwrap();
        columns.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    assert!(listing(&archive).starts_with("-rwxr-xr-x 1 0 0 3 "));
    assert!(listing(&archive).contains("crw------- 1 0 0 5, 1 "));
    let link = Initramfs::new().symlink("/sh", "busybox").finish();
    assert!(listing(&link).ends_with(" sh -> busybox"));
}

#[test]
fn modules_for_containers_follow_with_an_index() {
    let (_, kernel, _) = cached();
    let whole = kernel.initramfs(b"odd");
    let first = Kernel { on_demand: Default::default(), ..kernel }.initramfs(b"odd");
    let second = whole.strip_prefix(&first[..]).unwrap();
    assert!(first.len().is_multiple_of(4), "Linux would not find the second archive");
    assert!(second.len() < 3 << 20, "they take {} bytes of every guest", second.len());

    let text = |command| String::from_utf8(filter(command, second)).unwrap();
    let (index, listing) = (text("cpio -i --to-stdout on-demand/index"), text("cpio -t"));
    for line in [
        "fuse",
        "char_major_10_200 tun",
        "fs_overlay overlay",
        "rtnl_link_veth veth",
        "br_netfilter llc stp bridge br_netfilter",
        "tcp_diag inet_diag tcp_diag",
    ] {
        assert!(index.lines().any(|found| found == line), "no {line:?} in {index}");
    }
    for file in index.lines().flat_map(|line| line.split(' ').skip(1)) {
        assert!(listing.contains(&format!("on-demand/{file}\n")), "{file} is missing");
    }
    let tun = filter("cpio -i --to-stdout on-demand/tun | xz -d", second);
    assert!(tun.starts_with(b"\x7fELF"));
}
