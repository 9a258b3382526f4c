//! Agents live on inside snapshots, and postcard knows fields and variants only by their places.
//!
//! `layout-N.json` has those of version N. A variant at the end of an enum is the only change that
//! may be made to it, by running this with `WARMFORK_UPDATE_INTERFACE=1`.

use std::{env, fs};

use serde_reflection::{ContainerFormat, Registry, Tracer, TracerConfig};
use warmfork_protocol::*;

fn current_layout() -> Registry {
    let mut tracer = Tracer::new(TracerConfig::default());
    macro_rules! trace {
        ($($name:ty),+) => { $(tracer.trace_simple_type::<$name>().unwrap();)+ };
    }
    // The registry is refused, by name, if an enum is left out here.
    trace!(Change, Stream, Ending, Input, ProcessOrder, FileTask, PipeOrder, VolumeOrder);
    trace!(Request, Reply, Call, Response, FileInfo);
    tracer.registry().unwrap()
}

#[test]
fn what_stored_agents_speak_has_only_grown() {
    let path = format!("{}/tests/layout-{VERSION}.json", env!("CARGO_MANIFEST_DIR"));
    let kept: Registry = serde_json::from_str(&fs::read_to_string(&path).unwrap()).unwrap();
    let current = current_layout();
    for (name, old) in &kept {
        match (old, &current[name]) {
            (ContainerFormat::Enum(old), ContainerFormat::Enum(new)) => old
                .iter()
                .for_each(|(at, variant)| assert_eq!(Some(variant), new.get(at), "{name}")),
            (old, new) => assert_eq!(old, new, "{name}"),
        }
    }
    if env::var_os("WARMFORK_UPDATE_INTERFACE").is_none() {
        return assert!(
            kept == current,
            "it has grown: record that with WARMFORK_UPDATE_INTERFACE=1"
        );
    }
    let line = |(name, format)| format!("{name:?}: {}", serde_json::to_string(format).unwrap());
    let lines: Vec<_> = current.iter().map(line).collect();
    fs::write(path, format!("{{\n{}\n}}\n", lines.join(",\n"))).unwrap();
}
