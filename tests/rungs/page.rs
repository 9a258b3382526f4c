//! The page at `/ui`, in Chromium.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use warmfork_tests::{Daemon, JSON, eventually, scratch, variable};

use crate::command;

const TOKEN: &str = "a-viewers-token-0123456789";
/// `any:` and the token.
const BASIC: &str = "Authorization: Basic YW55OmEtdmlld2Vycy10b2tlbi0wMTIzNDU2Nzg5";
const MARKUP: &str = "<img src=x onerror=alert(1)></script><b>";

struct Browser(Child, BufReader<ChildStdout>);

impl Browser {
    fn open(url: &str) -> Self {
        let mut driver = Command::new("python3");
        driver.args(["clients/browser.py", url]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut driver = driver.spawn().unwrap();
        let values = BufReader::new(driver.stdout.take().unwrap());
        Self(driver, values)
    }

    fn value(&mut self, expression: &str) -> Value {
        writeln!(self.0.stdin.as_ref().unwrap(), "{expression}").unwrap();
        serde_json::from_str(&(&mut self.1).lines().next().unwrap().unwrap()).unwrap()
    }

    fn text(&mut self, id: &str) -> String {
        self.value(&format!("document.getElementById('{id}')?.innerText"))
            .as_str()
            .unwrap_or("")
            .into()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

#[test]
fn the_page_needs_a_token_follows_the_daemon_and_shows_markup_as_text() {
    let folder = scratch();
    std::fs::write(folder.path().join("token"), TOKEN).unwrap();
    let mut serve = command(&folder.path().join("data"));
    let daemon = Daemon::start(serve.arg("--token-file").arg(folder.path().join("token")));
    for route in ["/ui", "/ui/state"] {
        let refused = daemon.get(route);
        assert!(
            refused.status == 401
                && refused.header("www-authenticate").unwrap().starts_with("Basic")
        );
        assert_eq!(daemon.with(BASIC).get(route).status, 200);
    }
    let linked = daemon.with(BASIC).with("Sec-Fetch-Site: cross-site");
    assert_eq!(["/ui", "/ui/state"].map(|route| linked.get(route).status), [200, 403]);
    assert_eq!(daemon.with(BASIC).get("/v1/sandboxes").status, 401);
    assert_eq!(daemon.with(BASIC).post("/ui/state", json!({})).status, 405);

    let mut browser = Browser::open(&format!("http://any:{TOKEN}@{}/ui", daemon.address));
    eventually("it is live", || browser.text("status") == "Live");
    assert!(browser.text("snapshots").contains("None yet"));
    assert!(browser.text("rungs").contains("forkserver\tavailable"));

    let (api, image) =
        (daemon.bearing(TOKEN), format!("oci:{}:busybox", variable("WARMFORK_TEST_IMAGES")));
    api.post("/v1/snapshots", json!({"tag": "base", "image": image, "rung": "forkserver"}))
        .json(201);
    let layer =
        json!({"tag": "layer", "recipe": "base = 'base'\n[[step]]\nrun = 'seq 400000 > /large'"});
    let build = api.post("/v1/builds", layer).json(202);
    api.get(&format!("/v1/builds/{}/log?follow=true", build["id"].as_str().unwrap()));
    api.send("PUT", "/v1/pools/base", &[JSON], r#"{"min": 2}"#).json(200);
    let sandbox =
        api.fork_with(json!({"snapshot_tag": "layer", "labels": {"note": MARKUP}})).remove(0);
    eventually("it shows the pool", || browser.text("pools").contains("base\t2 of 2"));
    eventually("it shows the sandbox", || browser.text("sandboxes").contains(sandbox.id()));
    let [snapshots, sandboxes] = ["snapshots", "sandboxes"].map(|id| browser.text(id));
    assert!(snapshots.contains("└ layer") && snapshots.contains("2.6 MiB"), "{snapshots}");
    assert!(sandboxes.contains(MARKUP) && sandboxes.matches("iB").count() == 2, "{sandboxes}");
    assert!(browser.text("timings").contains("A create\tforkserver\t1\t"));
    assert_eq!(browser.value("document.querySelectorAll('img, b, form, button, input').length"), 0);
    drop(sandbox);
    eventually("it shows its end", || browser.text("sandboxes").contains("None."));
    assert_eq!(browser.value("problems"), json!([]));
    let requests = browser.value("requests");
    let is_own = |url: &Value| url.as_str().unwrap().contains(&format!("{}/ui", daemon.address));
    assert!(requests.as_array().unwrap().iter().all(is_own), "{requests}");

    drop(daemon);
    eventually("it says that it is stale", || browser.text("status").starts_with("Not live"));
}
