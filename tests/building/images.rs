//! What an image brings with it.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use warmfork_tests::assert_fields;

use super::{SMALL, Workshop, configured_busybox, test_image};

const SERVER: &str =
    r#"echo "serving $0"; echo "$0 $(id -u) $COLOUR" > index.html; exec httpd -f -p 80"#;

pub fn an_images_settings_apply_and_its_start_command_is_inherited(shop: &Workshop) {
    let (_layout, image) = configured_busybox(&[
        "--config.env=PATH=/opt/tools:/bin",
        "--config.env=COLOUR=image",
        "--config.env=SHAPE=image",
        "--config.env=SIZE=image",
        "--config.workingdir=/home/app/site",
        "--config.user=app",
        "--config.entrypoint=sh",
        "--config.entrypoint=-c",
        &format!("--config.entrypoint={SERVER}"),
        "--config.cmd=pages",
    ]);
    let [tag, derived, wrong] = ["served", "derived", "wrong-port"].map(|name| shop.tag(name));
    let tool = "mkdir -p /opt/tools; printf '#!/bin/sh\\necho found' > /opt/tools/tool; chmod +x /opt/tools/tool";
    let ready = ["--image", &image, "--run", tool, "--ready-http", "http://localhost/"];
    shop.build(&tag, &[&ready, SMALL].concat()).ok();

    let env = json!({"SHAPE": "sandbox", "SIZE": "sandbox"});
    let sandbox = shop.api.fork_with(json!({"snapshot_tag": tag, "env": env})).remove(0);
    assert_fields!(sandbox.exec(&["tool"]), {"stdout": "found\n"});
    let listed =
        sandbox.post("exec", json!({"args": ["env"], "env": {"SIZE": "a 'b'\nc"}})).json(200);
    let listed = listed["stdout"].as_str().unwrap();
    for expected in ["COLOUR=image\n", "SHAPE=sandbox\n", "SIZE=a 'b'\nc\n", "HOME=/home/app\n"] {
        assert!(listed.contains(expected), "{listed}");
    }
    let names: BTreeSet<_> =
        listed.lines().filter_map(|line| Some(line.split_once('=')?.0)).collect();
    let own = ["COLOUR", "HOME", "HOSTNAME", "PATH", "SHAPE", "SIZE", "WARMFORK_SANDBOX_ID"];
    assert_eq!(names, own.into());
    let facts =
        "id -u; pwd; touch ~/mine; stat -c '%u %a' ~; ls /dev/fd/ > /dev/null; wget -qO- localhost";
    assert_eq!(sandbox.sh(facts), "1234\n/home/app/site\n1234 700\npages 1234 image");
    if shop.is_microvm() {
        assert_eq!(
            sandbox.sh("id -Gn > /dev/stdout; touch /etc/x 2>/dev/null || echo denied"),
            "app staff\ndenied"
        );
        let branch = sandbox.branch();
        assert_eq!(shop.api.fork(&branch).sh("echo $SHAPE"), "sandbox");
        shop.delete(&[&branch]);
    }

    shop.build(&derived, &["--base", &tag, "--run", "echo more > /home/app/site/more.html"]).ok();
    let pages = "wget -qO- localhost; wget -qO- localhost/more.html; id -u";
    assert_eq!(shop.api.fork(&derived).sh(pages), "pages 1234 image\nmore\n1234");
    let (base_files, info) = (shop.info(&tag)["files"].clone(), shop.info(&derived));
    let stored = |is_shared: bool| {
        let is_bases = |file: &&Value| {
            base_files.as_array().unwrap().iter().any(|it| it["path"] == file["path"])
        };
        let files =
            info["files"].as_array().unwrap().iter().filter(|file| is_bases(file) == is_shared);
        files.map(|file| file["stored_bytes"].as_u64().unwrap()).sum::<u64>()
    };
    assert!(stored(false) * 4 < stored(true), "{info}");

    let asked =
        ["--base", &tag, "-e", "COLOUR=new", "--ready-port", "8081", "--ready-timeout", "1"];
    shop.build(&wrong, &asked)
        .fails(1, &["ready check (port 8081)", "refused", "log ends:\n  | serving pages"]);
    let asked = ["--base", &tag, "--start", "echo bad setting >&2; exit 3", "--ready-port", "80"];
    shop.build(&wrong, &asked).fails(1, &["exited with status 3", "log ends:\n  | bad setting"]);
    shop.api.get(&format!("/v1/snapshots/{wrong}/info")).json(404);
    drop(sandbox);
    shop.delete(&[&tag, &derived]);
}

pub fn an_image_with_no_shell_works(shop: &Workshop) {
    let (tag, image) = (shop.tag("no-shell"), test_image("no-shell"));
    let asked = ["--image", &image, "--disk", "64", "--ready-port", "8080"];
    shop.build(&tag, &[&asked, SMALL, &["--", "/busybox", "httpd", "-f", "-p", "8080"]].concat())
        .ok();
    let sandbox = shop.api.fork(&tag);
    let links = sandbox.exec(&[
        "/busybox",
        "ls",
        "-L",
        "/dev/fd/1",
        "/dev/stdin",
        "/dev/stdout",
        "/dev/stderr",
        "/dev/shm",
        "/dev/ptmx",
    ]);
    assert_fields!(links, {"exit_code": 0});
    assert_fields!(sandbox.exec(&["/busybox", "wget", "-qO/dev/null", "localhost:8080/busybox"]), {"exit_code": 0});
    assert_fields!(sandbox.exec(&["sh"]), {"outcome": "not_started"});
    assert!(sandbox.eval("1")["error"].as_str().unwrap().contains("no Python"));
    let image = shop.info(&tag)["files"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["role"] == "image")
        .cloned();
    assert_fields!(image.unwrap(), {"bytes": 64 << 20});
    drop(sandbox);
    shop.delete(&[&tag]);
}
