use super::*;

fn host(leaves: &[(u32, u32, [u32; 4])]) -> Cpuid {
    let leaf = |&(function, index, [eax, ebx, ecx, edx]): &(u32, u32, [u32; 4])| Leaf {
        function,
        index,
        eax,
        ebx,
        ecx,
        edx,
        ..Default::default()
    };
    Cpuid::from_supported(&leaves.iter().map(leaf).collect::<Vec<_>>())
}

/// Like Sapphire Rapids with nested virtualisation on, asked on core 0x51.
fn intel() -> Cpuid {
    host(&[
        (0, 0, [0x1f, 0x756e_6547, 0x6c65_746e, 0x4965_6e69]),
        (1, 0, [0x8_06f8, 0x5180_0800, 0x76fa_b223, 0x0f8b_fbff]),
        (4, 0, [0xfc00_4121, 0x02c0_003f, 0x3f, 0]),
        (4, 3, [0xfc1f_c163, 0x0380_003f, 0x1_bfff, 4]),
        (4, 4, [0; 4]),
        (7, 0, [2, 0xf3bf_2ffb, 0x1a41_5fee, 0xafd1_4410]),
        (0xa, 0, [0x0830_0802, 0, 0, 0x8603]),
        (TOPOLOGY, 0, [1, 2, 0x100, 0x51]),
        (XSAVE, 0, [0x6_02e7, 0x2b00, 0x2b00, 0]),
        (XSAVE, 1, [0x1f, 0x2a00, 0x1800, 0]),
        (XSAVE, 2, [0x100, 0x240, 0, 0]),
        (XSAVE, 18, [0x2000, 0xb00, 6, 0]),
        (0x1d, 0, [1, 0, 0, 0]),
        (0x1f, 0, [1, 2, 0x100, 0x51]),
        (KVM_FEATURES, 0, [0x0100_7efb, 0, 0, 0]),
        (SIZES, 0, [0x30_3934, 0x0100_d200, 0, 0]),
    ])
}

/// Like Genoa, asked on core 0x51.
fn amd() -> Cpuid {
    host(&[
        (0, 0, [0x10, 0x6874_7541, 0x444d_4163, 0x6974_6e65]),
        (1, 0, [0xa1_0f11, 0x51c0_0800, 0x76fa_3203, 0x078b_fbff]),
        (AMD_FEATURES, 0, [0xa1_0f11, 0, 0x00c0_03f7, 0x2fd3_fbff]),
        (SIZES, 0, [0x3934, 0x1302_d205, 0x80bf, 0]),
        (0x8000_000a, 0, [1, 8, 0, 0x1001_943b]),
        (AMD_CACHES, 0, [0x4121, 0x01c0_003f, 0x3f, 0]),
        (AMD_CACHES, 3, [0x3_c163, 0x03c0_003f, 0x7fff, 1]),
        (AMD_TOPOLOGY, 0, [0x51, 0x128, 0x301, 0]),
        (0x8000_0022, 0, [1, 6, 0, 0]),
    ])
}

fn vcpu(host: Cpuid, id: u8, count: u8) -> Cpuid {
    Cpuid(host.for_vcpu(id, count))
}

#[test]
fn nested_virtualisation_and_counters_are_hidden() {
    let intel = vcpu(intel(), 0, 1);
    assert_eq!(intel.word((1, 0, ECX)), 0xf7fa_3203);
    assert_eq!(intel.word((0xa, 0, EAX)), 0);
    let amd = vcpu(amd(), 0, 1);
    assert_eq!(amd.word((AMD_FEATURES, 0, ECX)), 0x0040_03f3);
    assert_eq!([0x8000_000a, 0x8000_0022].map(|leaf| amd.word((leaf, 0, EAX))), [0, 0]);
}

#[test]
fn amx_is_hidden_wholly_and_avx_512_is_kept() {
    let guest = vcpu(intel(), 0, 1);
    assert_eq!(guest.word((7, 0, EDX)), 0xac81_4410);
    assert_eq!(guest.word((XSAVE, 0, EAX)), 0x2e7);
    assert_eq!(guest.word((XSAVE, 1, EAX)), 0xf);
    assert_eq!([2, 18].map(|component| guest.word((XSAVE, component, EAX))), [0x100, 0]);
    assert_eq!(guest.word((0x1d, 0, EAX)), 0);
}

#[test]
fn intel_topology_describes_the_guest() {
    let guest = vcpu(intel(), 4, 6);
    assert_eq!(guest.word((1, 0, EBX)), 0x0408_0800);
    let level = |index| [EAX, EBX, ECX, EDX].map(|at| guest.word((TOPOLOGY, index, at)));
    assert_eq!([level(0), level(1)], [[0, 1, 0x100, 4], [3, 6, 0x201, 4]]);
    assert_eq!([0, 3, 4].map(|cache| guest.word((4, cache, EAX))), [0x1c00_0121, 0x1c01_c163, 0]);
    assert_eq!([guest.word((0x1f, 0, EBX)), guest.word((SIZES, 0, ECX))], [0, 0]);
}

#[test]
fn amd_topology_describes_the_guest() {
    let guest = vcpu(amd(), 31, 32);
    assert_eq!(guest.word((SIZES, 0, ECX)), 0x501f);
    assert_eq!([EAX, EBX, ECX].map(|at| guest.word((AMD_TOPOLOGY, 0, at))), [31, 31, 0]);
    assert_eq!([0, 3].map(|cache| guest.word((AMD_CACHES, cache, EAX))), [0x121, 0x7_c163]);
    assert_eq!([1, 2].map(|count| vcpu(amd(), 0, count).word((1, 0, EDX)) >> 28 & 1), [0, 1]);
}

#[test]
fn vendor_and_address_width_are_read() {
    assert_eq!((intel().vendor().as_str(), intel().physical_address_bits()), ("GenuineIntel", 48));
    assert_eq!((amd().vendor().as_str(), amd().physical_address_bits()), ("AuthenticAMD", 52));
}

#[test]
fn a_guest_of_a_baseline_sees_no_more_than_it_records_and_runs_on_an_older_host() {
    let profile = |cpuid: &Cpuid, features| crate::CpuProfile {
        vendor: cpuid.vendor(),
        features,
        tsc_khz: 2_000_000,
        can_scale_tsc: false,
    };
    let (mut new, lzcnt_and_lahf) = (intel(), 0x21);
    new.0.retain(|leaf| leaf.function != AMD_FEATURES);
    new.0.push(Leaf { function: AMD_FEATURES, ecx: lzcnt_and_lahf, ..Default::default() });
    let mut old = new.clone();
    // Haswell's, which has no AVX-512.
    old.0.iter_mut().filter(|leaf| leaf.function == 7).for_each(|leaf| leaf.ebx = 0x7a9);
    let [new_host, old_host] = [&new, &old].map(|cpuid| profile(cpuid, cpuid.features()));

    let recorded = new_host.baseline(3).unwrap();
    assert_eq!(new.clone().limited_to(&recorded).features(), recorded);
    assert_eq!(old_host.can_run(&profile(&new, recorded)), Ok(()));
    assert!(old_host.can_run(&new_host).is_err());
    assert!(old_host.can_run(&profile(&new, new_host.baseline(4).unwrap())).is_err());
    assert!(old_host.baseline(4).unwrap_err().contains("leaf 0x7.0 EBX"));
}
