//! Mixed load on daemons that are killed or upgraded under it. Each worker knows what its sandboxes
//! must hold, and checks that after every restart.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};
use warmfork_tests::{Api, scaled, signal, size};

use crate::recovery::{Site, listed};

const WORKERS: usize = 3;
const MOST_SANDBOXES: usize = 4;

/// The daemon has gone.
struct Cut;

struct Worker<'a> {
    site: &'a Site<'a>,
    label: String,
    random: fastrand::Rng,
    /// By id, the values that it may hold: two, if a change was cut short. It is removed before
    /// anything that could end it.
    values: BTreeMap<String, Vec<u32>>,
    done: BTreeMap<&'static str, usize>,
}

pub fn run(site: &Site) {
    let setting = |name| std::env::var(name).ok().map(|text: String| text.parse::<u64>().unwrap());
    let usual = if site.is_microvm { size(12, 200) } else { size(300, 20_000) };
    let most = setting("WARMFORK_SOAK_OPERATIONS").unwrap_or(usual) as usize;
    let deadline =
        Instant::now() + Duration::from_secs(setting("WARMFORK_SOAK_SECS").unwrap_or(1800));
    let seed = setting("WARMFORK_SOAK_SEED").unwrap_or_else(|| fastrand::u64(..));
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let worker = |n| Worker {
        site,
        label: format!("worker{n}"),
        random: random.fork(),
        values: BTreeMap::new(),
        done: BTreeMap::new(),
    };
    let mut workers: Vec<_> = (0..WORKERS).map(worker).collect();

    let mut daemon = site.start();
    let (idle, begun, mut pids, mut restarts) = (site.idle(), AtomicUsize::new(0), Vec::new(), 0);
    while begun.load(Ordering::Relaxed) < most && Instant::now() < deadline {
        let end =
            most.min(begun.load(Ordering::Relaxed) + random.usize(1..=(most / 2).clamp(1, 200)));
        let (how, api) = ([Signal::KILL, Signal::KILL, Signal::TERM][restarts % 3], &*daemon);
        std::thread::scope(|scope| {
            let threads = workers.iter_mut().map(|worker| {
                scope.spawn(|| {
                    while worker.act(api).is_ok() {
                        begun.fetch_add(1, Ordering::Relaxed);
                    }
                })
            });
            let threads: Vec<_> = threads.collect();
            while begun.load(Ordering::Relaxed) < end
                && Instant::now() < deadline
                && !threads.iter().any(|it| it.is_finished())
            {
                std::thread::sleep(Duration::from_millis(scaled(3)));
            }
            let is_early = threads.iter().any(|it| it.is_finished());
            signal(daemon.pid(), how);
            assert!(!is_early, "a worker has failed, or lost its daemon:\n{}", daemon.log());
        });
        pids.extend(site.parents());
        daemon.wait();
        (daemon, restarts) = (site.start(), restarts + 1);
        workers.iter_mut().for_each(|worker| worker.audit(&daemon));
    }
    crate::recovery::delete_sandboxes(&daemon);
    site.await_idle(&idle, &pids);
    let mut done = BTreeMap::<_, usize>::new();
    workers
        .iter()
        .flat_map(|it| &it.done)
        .for_each(|(name, count)| *done.entry(name).or_default() += count);
    println!("{restarts} restarts among {done:?}");
}

impl Worker<'_> {
    fn act(&mut self, api: &Api) -> Result<(), Cut> {
        let (id, dice) = (self.random.choice(self.values.keys().cloned()), self.random.u8(..20));
        let name = match (id, dice) {
            (None, _) => self.create(api).map(|()| "create"),
            (_, 0..4) if self.values.len() < MOST_SANDBOXES => self.create(api).map(|()| "create"),
            (Some(id), 0..6) => self.delete(api, &id).map(|()| "delete"),
            (Some(id), 6) => self.kill(api, &id).map(|()| "kill"),
            (Some(id), 7..10) if self.site.is_microvm => self.branch(api, &id).map(|()| "branch"),
            (Some(id), 10..12) if self.site.is_microvm => self.pause(api, &id).map(|()| "pause"),
            (Some(id), 12) => {
                let hang = json!({"args": ["sleep", "600"], "timeout_secs": 1});
                let reply = send(api, "POST", &format!("/v1/sandboxes/{id}/exec"), hang, 200)?;
                assert_eq!(reply["outcome"], "timeout");
                Ok("time out")
            }
            (_, 13) if !self.site.is_microvm => {
                let reply = send(
                    api,
                    "POST",
                    "/v1/run",
                    json!({"code": "print(6 * 7)", "rung": "forkserver"}),
                    200,
                )?;
                assert_eq!(reply["stdout"], "42\n", "{reply}");
                Ok("snippet")
            }
            (Some(id), 14..17) => self.check(api, &id).map(|()| "read"),
            (Some(id), _) => self.write(api, &id).map(|()| "write"),
        };
        *self.done.entry(name?).or_default() += 1;
        Ok(())
    }

    fn fork(&self, api: &Api, tag: &str, has_network: bool) -> Result<String, Cut> {
        let network = has_network.then(|| json!({"allow": []}));
        let request = json!({"snapshot_tag": tag, "labels": {&self.label: ""}, "network": network});
        Ok(send(api, "POST", "/v1/sandboxes", request, 201)?[0]["id"].as_str().unwrap().into())
    }

    fn create(&mut self, api: &Api) -> Result<(), Cut> {
        let has_network = self.random.u8(..4) == 0;
        self.values.insert(self.fork(api, self.site.tag, has_network)?, vec![0]);
        Ok(())
    }

    fn write(&mut self, api: &Api, id: &str) -> Result<(), Cut> {
        let value = self.random.u32(1..);
        self.values.get_mut(id).unwrap().push(value);
        python(
            api,
            id,
            &format!(
                "value = {value}\nwith open('/srv/value', 'w') as file: file.write(str(value))"
            ),
        )?;
        self.values.insert(id.into(), vec![value]);
        Ok(())
    }

    fn check(&mut self, api: &Api, id: &str) -> Result<(), Cut> {
        let value = read(api, id)?;
        assert!(self.values[id].contains(&value), "{id} has {value}, not {:?}", self.values[id]);
        self.values.insert(id.into(), vec![value]);
        Ok(())
    }

    fn delete(&mut self, api: &Api, id: &str) -> Result<(), Cut> {
        self.values.remove(id);
        send(api, "DELETE", &format!("/v1/sandboxes/{id}"), Value::Null, 204).map(drop)
    }

    fn kill(&mut self, api: &Api, id: &str) -> Result<(), Cut> {
        let path = format!("/v1/sandboxes/{id}");
        let pid = send(api, "GET", &path, Value::Null, 200)?["pid"].as_u64().unwrap();
        self.values.remove(id);
        signal(pid as u32, Signal::KILL);
        assert_eq!(
            send(api, "POST", &format!("{path}/ping"), json!({}), 500)?["code"],
            "sandbox_lost"
        );
        self.delete(api, id)
    }

    /// The child takes its source's place, so chains grow.
    fn branch(&mut self, api: &Api, id: &str) -> Result<(), Cut> {
        let tag = self.label.clone();
        send(api, "POST", &format!("/v1/sandboxes/{id}/branch"), json!({"tag": tag}), 201)?;
        let child = self.fork(api, &tag, false)?;
        self.values.insert(child.clone(), self.values[id].clone());
        send(api, "DELETE", &format!("/v1/snapshots/{tag}"), Value::Null, 204)?;
        self.check(api, &child).and_then(|()| self.delete(api, id))
    }

    fn pause(&mut self, api: &Api, id: &str) -> Result<(), Cut> {
        for verb in ["pause", "resume"] {
            send(api, "POST", &format!("/v1/sandboxes/{id}/{verb}"), json!({}), 200)?;
        }
        self.check(api, id)
    }

    fn audit(&mut self, api: &Api) {
        let found = listed(api, &format!("/v1/sandboxes?label={}", self.label));
        let found: Vec<_> = found.iter().map(|info| info["id"].as_str().unwrap()).collect();
        let unknown: Vec<_> = found.iter().filter(|id| !self.values.contains_key(**id)).collect();
        // Only the one request that was cut short can have left one.
        assert!(
            unknown.len() <= 1 && found.len() == self.values.len() + unknown.len(),
            "{found:?} {:?}",
            self.values
        );
        for id in unknown {
            api.delete(&format!("/v1/sandboxes/{id}")).json(204);
        }
        for id in Vec::from_iter(self.values.keys().cloned()) {
            if self.site.is_microvm {
                api.post(&format!("/v1/sandboxes/{id}/resume"), json!({})).json(200);
            }
            assert!(self.check(api, &id).is_ok());
        }
        assert!([204, 404].contains(&api.delete(&format!("/v1/snapshots/{}", self.label)).status));
    }
}

/// The one value that is both in its memory and on its disk.
fn read(api: &Api, id: &str) -> Result<u32, Cut> {
    let code = "int(open('/srv/value').read()) == value and value if 'value' in globals() else 0";
    Ok(python(api, id, code)?.as_str().unwrap().parse().unwrap())
}

fn python(api: &Api, id: &str, code: &str) -> Result<Value, Cut> {
    let request = json!({"code": code, "timeout_secs": scaled(60)});
    let mut reply = send(api, "POST", &format!("/v1/sandboxes/{id}/eval"), request, 200)?;
    assert!(reply["error"].is_null(), "{reply}");
    Ok(reply["result"].take())
}

/// A whole reply must have `status`.
#[track_caller]
fn send(api: &Api, method: &str, route: &str, body: Value, status: u16) -> Result<Value, Cut> {
    let reply = api.try_send(method, route, &body);
    let (head, body) = reply.split_once("\r\n\r\n").ok_or(Cut)?;
    assert!(head.starts_with(&format!("HTTP/1.1 {status}")), "{method} {route}: {reply}");
    if status == 204 { Ok(Value::Null) } else { serde_json::from_str(body).map_err(|_| Cut) }
}
