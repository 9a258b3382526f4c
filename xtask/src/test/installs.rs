//! Installs each package outside the checkout, and runs what it installed.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::Run;
use crate::{dist, say};

const NOBODY: u32 = 65534;

pub fn check(binary: &Path) -> Result<()> {
    let open = Permissions::from_mode(0o755);
    let scratch = tempfile::Builder::new()
        .prefix("warmfork-installs-")
        .permissions(open)
        .tempdir_in("/var/tmp")?;
    let (folder, packages) = (scratch.path(), dist::make(binary, &scratch.path().join("dist"))?);
    let shell = |script: &str, file: &Path| {
        Command::new("sh").args(["-ec", script, "sh"]).arg(file).current_dir(folder).quietly()
    };
    shell(r#"mkdir tar; tar -xf "$1" -C tar --strip-components 1"#, &packages.tarball)?;
    // Its scripts run too, and must leave this machine's own services alone.
    let dpkg = r#"mkdir -p deb/var/lib/dpkg; PATH=$PATH:/usr/sbin:/sbin
        dpkg --root "$PWD/deb" --log /dev/null --force-depends,not-root,script-chrootless -i "$1"
        test -f deb/usr/lib/systemd/system/warmfork.service"#;
    shell(dpkg, &packages.debian)?;
    let pip = r#"python3 -m venv pip; pip/bin/pip install "$1"; pip/bin/python -c 'from warmfork import Client'"#;
    shell(pip, &packages.wheel)?;
    let npm = r#"npm install --global --prefix "$PWD/npm" --no-audit --no-fund "$1"; cd npm/lib
        node --input-type=module -e 'import { Client } from "warmfork"'"#;
    shell(npm, &packages.npm)?;

    let own = fs::metadata(folder)?.uid();
    if own != 0 {
        say!("SKIPPED: running each package as root, since this is not root");
    }
    for (prefix, share) in
        [("tar", "."), ("deb/usr", "."), ("pip", "."), ("npm", "lib/node_modules/warmfork")]
    {
        let (prefix, share) = (folder.join(prefix), folder.join(prefix).join(share).join("share"));
        for (file, word) in [
            ("man/man1/warmfork.1", "warmfork serve"),
            ("bash-completion/completions/warmfork", "--data-dir"),
        ] {
            ensure!(fs::read_to_string(share.join(file))?.contains(word), "{file} lacks {word}");
        }
        for user in [own].into_iter().chain((own == 0).then_some(NOBODY)) {
            let printed = run_as(user, &prefix, folder)?;
            ensure!(printed == "42\n", "{} printed {printed:?} for user {user}", prefix.display());
        }
    }
    Ok(())
}

/// With an empty home, and no variable but for the floor, so that it needs no KVM.
fn run_as(user: u32, prefix: &Path, folder: &Path) -> Result<String> {
    let home = tempfile::tempdir_in(folder)?;
    std::os::unix::fs::chown(home.path(), Some(user), None)?;
    let mut run = Command::new(prefix.join("bin/warmfork"));
    run.env_clear().env("HOME", home.path()).env("WARMFORK_MIN_ISOLATION", "process");
    if user == NOBODY {
        run.uid(user).gid(user);
    }
    run.args(["run", "-c", "print(6*7)"]).current_dir(home.path()).read()
}
