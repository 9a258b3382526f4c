//! The OCI images that tests build from, as one layout. They stand in for public images, so that
//! no test needs a public registry.

mod services;
mod tree;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::debian::Packages;
use crate::lab::prepared;
use crate::process::Run;
use crate::{machine, say};
use tree::Tree;

/// A change to any of these makes the images anew.
const SOURCES: [&str; 6] = [
    include_str!("mod.rs"),
    include_str!("services.rs"),
    include_str!("tree.rs"),
    include_str!("../../debian.rs"),
    services::NODE_ENTRYPOINT,
    services::POSTGRES_ENTRYPOINT,
];

type Fill = fn(&mut Tree, &Packages) -> Result<()>;
const IMAGES: [(&str, Fill); 4] = [
    ("busybox", |tree, _| busybox(tree)),
    ("no-shell", |tree, _| no_shell(tree)),
    ("node", services::node),
    ("postgres", services::postgres),
];

pub fn layout() -> Result<PathBuf> {
    machine::ensure_programs(&[("umoci", "umoci")])?;
    machine::ensure_static_busybox()?;
    let folder = prepared::folder("oci-images", SOURCES, |folder| {
        say!("fetching Debian's packages for the test images");
        let packages = Packages::fetch(&services::PACKAGES.concat())?;
        let layout = folder.join("layout");
        machine::program("umoci")?.args(["init", "--layout"]).arg(&layout).succeed()?;
        for (tag, fill) in IMAGES {
            say!("making the test image {tag}");
            let mut tree = Tree::new_in(folder)?;
            fill(&mut tree, &packages).and_then(|()| tree.add_to(&layout, tag)).context(tag)?;
        }
        machine::program("umoci")?.args(["gc", "--layout"]).arg(&layout).succeed()?;
        open_to_all(folder)
    })?;
    Ok(folder.join("layout"))
}

/// Some tests build as another user.
fn open_to_all(folder: &Path) -> Result<()> {
    machine::program("chmod")?.args(["-R", "a+rX"]).arg(folder).succeed()
}

fn no_shell(tree: &mut Tree) -> Result<()> {
    tree.write("busybox", 0o755, static_busybox()?)
}

fn busybox(tree: &mut Tree) -> Result<()> {
    small_system(tree, "app", 1234, "/home/app")?;
    tree.own_folder("home/app", 0o700, 1234)
}

/// Busybox, the usual folders, root, and one more user, who is also in the group `staff`.
fn small_system(tree: &mut Tree, user: &str, id: u32, home: &str) -> Result<()> {
    tree.write("bin/busybox", 0o755, static_busybox()?)?;
    let applets = machine::program("busybox")?.arg("--list").read()?;
    for applet in applets.lines().filter(|&applet| applet != "busybox") {
        tree.link(&format!("bin/{applet}"), "busybox")?;
    }
    tree.link("usr/bin/env", "/bin/busybox")?;
    tree.own_folder("root", 0o700, 0)?;
    tree.own_folder("tmp", 0o1777, 0)?;
    let users = format!("root:x:0:0:root:/root:/bin/sh\n{user}:x:{id}:{id}::{home}:/bin/sh\n");
    tree.write("etc/passwd", 0o644, users)?;
    tree.write("etc/group", 0o644, format!("root:x:0:\nstaff:x:50:{user}\n{user}:x:{id}:\n"))
}

fn static_busybox() -> Result<Vec<u8>> {
    Ok(fs::read(machine::find_program("busybox").context("busybox is not installed")?)?)
}
