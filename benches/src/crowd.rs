//! What a create, a listing and a delete cost for each sandbox in a crowd, and in a tenth of it.
//!
//! The two sizes take turns. A create and a delete are each timed for one sandbox more than the
//! crowd, and a listing is divided by its length. Every member of the crowd must answer.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use crate::Engine;
use crate::api::Client;
use crate::host::settle;
use crate::measures::timed;
use crate::report::{line_up, median};
use crate::target::Target;

const ROUNDS: usize = 2;
const SAMPLES: usize = 7;

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
pub enum Kind {
    Forkserver,
    Builtin,
    Firecracker,
}

impl From<Engine> for Kind {
    fn from(engine: Engine) -> Self {
        match engine {
            Engine::Builtin => Self::Builtin,
            Engine::Firecracker => Self::Firecracker,
        }
    }
}

pub fn run(kinds: &[Kind], warmfork: &Path, data_parent: &Path) -> Result<String> {
    let heading = ["", "", "ms in a tenth", "ms in the crowd", "ratio (goal: at most 2)"];
    let mut rows = vec![heading.map(String::from).to_vec()];
    for kind in kinds {
        let (target, size) = match kind {
            Kind::Forkserver => (forkserver(warmfork, data_parent)?, 1000),
            Kind::Builtin => (Target::warmfork(warmfork, Engine::Builtin, data_parent)?, 100),
            Kind::Firecracker => {
                (Target::warmfork(warmfork, Engine::Firecracker, data_parent)?, 100)
            }
        };
        let (mut client, mut crowd) = (Client::connect(&target)?, Vec::new());
        let mut samples: [[Vec<f64>; 3]; 2] = Default::default();
        for _ in 0..ROUNDS {
            for (size, samples) in [size / 10, size].into_iter().zip(&mut samples) {
                crowd
                    .split_off(size.min(crowd.len()))
                    .iter()
                    .try_for_each(|id: &String| client.delete(id))?;
                if crowd.len() < size {
                    crowd.extend(client.create(&target.tag, size - crowd.len())?);
                }
                crowd.iter().try_for_each(|id| client.expect(id, "6 * 7", "42"))?;
                (0..SAMPLES).try_for_each(|_| sample(&mut client, &target.tag, size, samples))?;
            }
        }
        for (index, name) in ["create", "list", "delete"].into_iter().enumerate() {
            let [few, many] = [0, 1].map(|size| median(&samples[size][index]));
            let figures = [format!("{few:.3}"), format!("{many:.3}"), format!("{:.2}", many / few)];
            rows.push(
                [format!("{size} on {}", target.name), name.into()]
                    .into_iter()
                    .chain(figures)
                    .collect(),
            );
        }
    }
    Ok(line_up(&rows))
}

fn forkserver(warmfork: &Path, data_parent: &Path) -> Result<Target> {
    let mut target = Target::serve("forkserver", warmfork, data_parent)?;
    target.tag = "crowd".into();
    let snapshot = json!({"tag": target.tag, "rung": "forkserver"});
    Client::connect(&target)?.call("POST", "/v1/snapshots", Some(snapshot))?;
    Ok(target)
}

fn sample(client: &mut Client, tag: &str, size: usize, samples: &mut [Vec<f64>; 3]) -> Result<()> {
    settle()?;
    let (ids, create) = timed(|| client.create(tag, 1))?;
    let (_, list) = timed(|| client.call("GET", "/v1/sandboxes", None))?;
    let ((), delete) = timed(|| client.delete(&ids[0]))?;
    for (samples, cost) in samples.iter_mut().zip([create, list / (size + 1) as f64, delete]) {
        samples.push(cost);
    }
    Ok(())
}
