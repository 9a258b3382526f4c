//! What depends most on the host's CPU and kernel.

use serde_json::json;
use warmfork_snapshots::Store;

use crate::building::test_image;
use crate::workers::busybox;
use crate::world::{World, skip_unless};

pub fn a_fork_computes_on_every_cpu(world: &World) {
    let child = world.sandbox();
    assert_eq!(child.python("import os; os.sched_getaffinity(0)"), "{0, 1}");
    assert_eq!(world.sandbox().sh("nproc"), "2");
    let (tag, all) = (
        child.branch(),
        "{len(os.sched_getaffinity(int(it))) for it in os.listdir('/proc/self/task')}",
    );
    assert_eq!([child.python(all), world.daemon().fork(&tag).python(all)], ["{2}", "{2}"]);
    assert_eq!(world.daemon().fork(&tag).sh("nproc"), "2");
    world.delete_snapshots(&[&tag]);
    let sums = child.python(
        "import os\ndef on(cpu):\n    os.sched_setaffinity(0, [cpu])\n\
         \x20   return float(np.sqrt(np.arange(1000.0) ** 2).sum())\n\
         [on(cpu) for cpu in range(os.cpu_count())]",
    );
    assert_eq!(sums, "[499500.0, 499500.0]");
}

pub fn vector_registers_and_timers_survive_a_fork(world: &World) {
    let parent = world.sandbox();
    // movups xmm7, [rdi]; spin: cmp byte [rdi+32], 0; je spin; movups [rdi+64], xmm7; ret
    // With AVX, the same on all of ymm7.
    parent.python(
        "import ctypes, mmap, threading, time\n\
         avx = ' avx ' in open('/proc/cpuinfo').read()\n\
         load, store, width = ('c5fc103f', 'c5fc117f40', 32) if avx else ('0f103f', '0f117f40', 16)\n\
         code = mmap.mmap(-1, 4096, prot=7); code.write(bytes.fromhex(load + '807f2000 74fa' + store + 'c3'))\n\
         hold = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(ctypes.addressof(ctypes.c_char.from_buffer(code)))\n\
         data = ctypes.create_string_buffer(bytes(range(1, 33)), 96)\n\
         thread = threading.Thread(target=hold, args=[data]); thread.start(); time.sleep(0.5)",
    );
    let tag = parent.branch();
    let check =
        "data[32] = 1; thread.join(); time.sleep(0.1); data.raw[64:64 + width] == data.raw[:width]";
    assert_eq!(parent.python(check), "True");
    assert_eq!(world.daemon().fork(&tag).python(check), "True");
}

pub fn a_guest_sees_no_virtualisation(world: &World) {
    let flags = world.sandbox().sh("grep -m1 ^flags /proc/cpuinfo");
    let flags: Vec<_> = flags.split_whitespace().collect();
    assert!(flags.contains(&"hypervisor"), "{flags:?}");
    // Firecracker passes on what the host's KVM offers.
    if world.engine == "builtin" {
        assert!(
            !["vmx", "svm", "arch_perfmon", "perfctr_core"].iter().any(|flag| flags.contains(flag)),
            "{flags:?}"
        );
    }
}

pub fn a_baseline_hides_newer_features(world: &World) {
    let (whole, tag) = (busybox(world), world.tag("baseline"));
    let flags = |tag: &str| {
        world
            .daemon()
            .fork(tag)
            .sh("grep -m1 ^flags /proc/cpuinfo; grep -m1 ^address /proc/cpuinfo")
    };
    skip_unless(flags(&whole).contains(" bmi2 "), "this CPU has nothing to hide");
    let mut request = json!({"tag": tag, "image": test_image("busybox"), "engine": world.engine, "memory_mib": 128, "vcpus": 1});
    request["cpu_baseline"] = "x86-64-v9".into();
    world.daemon().post("/v1/snapshots", request.clone()).refuses(
        400,
        "invalid_argument",
        "x86-64-v3",
    );
    request["cpu_baseline"] = "x86-64-v2".into();
    world.daemon().post("/v1/snapshots", request).json(201);
    let seen = flags(&tag);
    assert!(
        seen.contains(" sse4_2 ") && !seen.contains(" xsave") && !seen.contains(" bmi"),
        "{seen}"
    );
    assert!(seen.contains("48 bits virtual"), "{seen}");

    let store = Store::open(world.data_dir()).unwrap();
    let [needed, all] = [&tag, &whole].map(|tag| store.summary(tag).unwrap().machine.cpu.features);
    assert!(
        needed != all && needed.iter().zip(&all).all(|(needed, all)| needed & !all == 0),
        "{needed:x?}"
    );
    world.delete_snapshots(&[&tag]);
}
