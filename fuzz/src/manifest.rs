//! A snapshot's manifest, as a pack brings it. The input is its JSON.

use serde_json::{Value, json};
use warmfork_snapshots::{Portable, Summary};

use crate::Target;

pub const TARGET: Target = Target { name: "manifest", seeds, check, max_heap_bytes: 4 << 20 };

fn check(json: &[u8]) -> bool {
    assert!(Portable::decode("tag", json.into()).is_err(), "it has no checksum");
    let mut encoded = with_checksum(json);
    let Ok(portable) = Portable::decode("tag", encoded.clone()) else { return false };

    let (summary, files) = (portable.summary(), portable.files());
    // Each of these becomes a path.
    for name in files.keys().chain([&summary.id.as_str()]) {
        assert!(name.len() == 64 && name.bytes().all(|it| b"0123456789abcdef".contains(&it)));
    }
    assert!(files.values().all(|&length| length <= 1 << 44));
    assert!(files.keys().all(|name| portable.role_of(name) != "unknown"));

    // A stranger may say nothing that only this store may.
    let origin = &summary.origin;
    assert!(summary.is_durable() && origin.note.is_none() && origin.stages.is_empty());
    assert!(origin.heritage.as_ref().is_none_or(|it| *it == json!({ "has_secrets": true })));

    // The store writes it again, and must be able to read that.
    let stored: Summary = serde_json::from_slice(&serde_json::to_vec(summary).unwrap()).unwrap();
    assert_eq!(&stored, summary);

    let index = json.iter().map(|&byte| usize::from(byte)).sum::<usize>() % encoded.len();
    encoded[index] ^= 1;
    assert!(Portable::decode("tag", encoded).is_err(), "a change at {index} went unseen");
    true
}

pub fn with_checksum(json: &[u8]) -> Vec<u8> {
    [&b"WFSNAP\r\n\x02\0\0\0"[..], blake3::hash(json).as_bytes(), json].concat()
}

/// Each of `files` is a `name` and its `bytes`.
pub fn naming(files: [Value; 7]) -> Value {
    let [state, memory_map, memory, changes, disk_map, image, working_set] = files;
    json!({
        "id": "0".repeat(64),
        "origin": { "created_at_unix": 1 },
        "machine": {
            "engine": "builtin", "engine_version": "1", "agent_protocol": 4, "host_kernel": "6",
            "cpu": { "vendor": "AuthenticAMD", "features": [1], "tsc_khz": 1 },
            "vcpus": 1, "memory_mib": 32, "preload": [],
        },
        "memory_changed_bytes": 0,
        "disk_changed_bytes": 0,
        "state": state,
        "memory": { "map": memory_map, "layers": [memory, changes], "grown_bytes": 0 },
        "disk": { "map": disk_map, "layers": [image], "grown_bytes": 0 },
        "working_set": working_set,
    })
}

fn seeds() -> Vec<Vec<u8>> {
    let file = |digit: usize| json!({ "name": digit.to_string().repeat(64), "bytes": 4096 });
    let plain = naming(std::array::from_fn(file));
    let mut full = plain.clone();
    full["edits"] = json!([file(0), file(9)]);
    full["unsynced_in_boot"] = "boot".into();
    full["machine"]["launch"] = json!({ "env": { "A": "\u{e9}\n" }, "wait": 0.5, "user": null });
    full["origin"] = json!({
        "created_at_unix": 1_800_000_000, "branched_from": "sandbox", "mode": "live",
        "pause_micros": 5, "note": [-1], "stages": ["key"],
        "heritage": { "has_secrets": true, "egress": ["*"] },
    });
    [plain, full].map(|manifest| manifest.to_string().into()).into()
}
