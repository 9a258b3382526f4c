//! `first` with a pool and without, in turns.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::api::Client;
use crate::host::time_limit;
use crate::measures::{SINGLE_CHILDREN, Trial, timed};
use crate::report::{Figure, median};

pub fn first_from_a_pool(trial: &mut Trial) -> Result<()> {
    let (target, mut samples) = (trial.target, [Vec::new(), Vec::new()]);
    let (mut client, route) = (Client::connect(target)?, format!("/v1/pools/{}", target.tag));
    for _ in 0..SINGLE_CHILDREN {
        for (size, samples) in samples.iter_mut().enumerate() {
            let deadline = Instant::now() + time_limit(60);
            client.call("PUT", &route, Some(json!({"min": size})))?;
            while client.call("GET", "/v1/pools", None)?[0]["ready"] != size {
                ensure!(Instant::now() < deadline, "the pool did not reach {size}");
                sleep(Duration::from_millis(50));
            }
            trial.settle()?;
            let (id, first) = timed(|| trial.first_answer(&mut client, &target.tag))?;
            let sandbox = client.call("GET", &format!("/v1/sandboxes/{id}"), None)?;
            ensure!(sandbox["pooled"] == (size == 1), "with a pool of {size}, it got {sandbox}");
            samples.push(first);
            trial.delete(&mut client, &id)?;
        }
    }
    client.call("DELETE", &route, None)?;
    let [unpooled, pooled] = samples.map(|values| median(&values));
    trial.figures.extend([(Figure::Unpooled, unpooled), (Figure::Pooled, pooled)]);
    Ok(())
}
