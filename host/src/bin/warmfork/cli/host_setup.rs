//! `warmfork setup host`: what a plain user needs of a stock distribution.

use std::fmt;
use std::fs;
use std::io::{self, IsTerminal};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::text;

const GROUP: &str = "kvm";
/// Each device, with the module that makes it.
const MODULES: [(&str, &str); 2] = [("/dev/fuse", "fuse"), ("/dev/net/tun", "tun")];
const GROUPS_DEVICES: [&str; 2] = ["kvm", "userfaultfd"];
/// Each denies user namespaces when it is 0.
const SETTINGS: [(&str, u32); 2] =
    [("user.max_user_namespaces", 65536), ("kernel.unprivileged_userns_clone", 1)];

#[derive(clap::Args)]
pub struct Arguments {
    /// Who will run warmfork [default: whoever ran sudo]
    #[arg(long, env = "SUDO_USER", hide_env = true, value_name = "NAME")]
    user: String,
    /// Make the changes without asking
    #[arg(long)]
    yes: bool,
}

enum Action {
    Run(Vec<String>),
    /// Adds to a file the lines that it lacks.
    Add(PathBuf, String),
    Write(PathBuf, String),
}

/// Each purpose, with what it takes.
#[derive(Default)]
struct Plan(Vec<(String, Vec<Action>)>);

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let plan = Plan::for_user(&self.user)?;
        if plan.0.is_empty() {
            text::line(format_args!("{} has all that this command can grant", self.user));
            return Ok(0);
        }
        for (purpose, actions) in &plan.0 {
            text::line(format_args!("To {purpose}:"));
            actions.iter().for_each(text::line);
        }
        ensure!(rustix::process::geteuid().is_root(), "nothing was changed: run this with sudo");
        ensure!(self.yes || is_confirmed()?, "nothing was changed: answer yes, or pass --yes");
        for (purpose, actions) in &plan.0 {
            actions
                .iter()
                .try_for_each(Action::apply)
                .with_context(|| format!("cannot {purpose}"))?;
        }
        text::note(format_args!("done: log in again as {}, and run `warmfork doctor`", self.user));
        Ok(0)
    }
}

fn is_confirmed() -> Result<bool> {
    let mut answer = String::new();
    if io::stdin().is_terminal() {
        text::note("make these changes? [y/N]");
        io::stdin().read_line(&mut answer)?;
    }
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

impl Plan {
    fn for_user(user: &str) -> Result<Self> {
        let uid = output(&["id", "-u", "--", user])
            .with_context(|| format!("there is no user {user:?}"))?;
        let mut plan = Self::default();
        for (device, module) in
            MODULES.into_iter().filter(|(device, _)| !Path::new(device).exists())
        {
            let at_boot = Action::Add("/etc/modules-load.d/warmfork.conf".into(), module.into());
            plan.add(format!("have {device}"), [run(&["modprobe", module]), at_boot]);
        }
        if uid != "0" {
            plan.grant_devices(user)?;
            plan.grant_namespaces()?;
            plan.grant_cgroups(&uid);
        }
        Ok(plan)
    }

    fn add(&mut self, purpose: impl Into<String>, actions: impl Into<Vec<Action>>) {
        self.0.push((purpose.into(), actions.into()));
    }

    fn grant_devices(&mut self, user: &str) -> Result<()> {
        let entry = output(&["getent", "group", GROUP]).ok();
        let gid: Option<u32> = entry.and_then(|entry| entry.split(':').nth(2)?.parse().ok());
        if !output(&["id", "-nG", "--", user])?.split(' ').any(|group| group == GROUP) {
            let create = gid.is_none().then(|| run(&["groupadd", "--system", GROUP]));
            let join = run(&["usermod", "--append", "--groups", GROUP, "--", user]);
            self.add(
                format!("put {user} in the group {GROUP}"),
                Vec::from_iter(create.into_iter().chain([join])),
            );
        }
        for name in GROUPS_DEVICES {
            let path = format!("/dev/{name}");
            let is_open = |it: fs::Metadata| {
                it.mode() & 0o6 == 0o6 || Some(it.gid()) == gid && it.mode() & 0o60 == 0o60
            };
            if fs::metadata(&path).is_ok_and(|device| !is_open(device)) {
                let rule = format!(r#"KERNEL=="{name}", GROUP="{GROUP}", MODE="0660""#);
                let at_boot = Action::Add("/etc/udev/rules.d/60-warmfork.rules".into(), rule);
                let actions =
                    [run(&["chgrp", GROUP, &path]), run(&["chmod", "660", &path]), at_boot];
                self.add(format!("let that group use {path}"), actions);
            }
        }
        Ok(())
    }

    fn grant_namespaces(&mut self) -> Result<()> {
        for (name, value) in SETTINGS.into_iter().filter(|(name, _)| setting(name) == "0") {
            let at_boot =
                Action::Add("/etc/sysctl.d/60-warmfork.conf".into(), format!("{name} = {value}"));
            let now = Action::Write(setting_path(name), value.to_string());
            self.add("let every user make user namespaces", [now, at_boot]);
        }
        if setting("kernel.apparmor_restrict_unprivileged_userns") == "1" {
            let (path, profile) =
                ("/etc/apparmor.d/warmfork", apparmor_profile(&std::env::current_exe()?)?);
            if fs::read_to_string(path).ok().as_deref().map(str::trim_end) != Some(&profile) {
                let actions = [
                    Action::Write(path.into(), profile),
                    run(&["apparmor_parser", "--replace", path]),
                ];
                self.add(
                    "let this program, or any that is put in its place, use user namespaces",
                    actions,
                );
            }
        }
        Ok(())
    }

    fn grant_cgroups(&mut self, uid: &str) {
        let path = PathBuf::from(format!("/etc/systemd/system/user@{uid}.service.d/warmfork.conf"));
        if Path::new("/run/systemd/system").exists() && !path.exists() {
            let unit = Action::Write(path, "[Service]\nDelegate=cpu memory pids".into());
            self.add(
                "allow limits under `systemd-run --user --scope`",
                [unit, run(&["systemctl", "daemon-reload"])],
            );
        }
    }
}

fn apparmor_profile(program: &Path) -> Result<String> {
    let is_plain =
        |path: &&str| path.chars().all(|it| it.is_alphanumeric() || "/._-+".contains(it));
    let path = program.to_str().filter(is_plain).with_context(|| {
        format!("AppArmor could misread the path {}: move it to /usr/local/bin", program.display())
    })?;
    Ok(format!("abi <abi/4.0>,\nprofile warmfork {path} flags=(unconfined) {{\n  userns,\n}}"))
}

impl Action {
    fn apply(&self) -> Result<()> {
        let (path, text) = match self {
            Self::Run(words) => return output(words).map(drop),
            Self::Write(path, text) => (path, text.clone()),
            Self::Add(path, line) => {
                let old = fs::read_to_string(path).unwrap_or_default();
                let lines = old.lines().filter(|known| known != line).chain([line.as_str()]);
                (path, Vec::from_iter(lines).join("\n"))
            }
        };
        let write = || {
            fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(path, text + "\n"))
        };
        write().with_context(|| format!("writing {}", path.display()))
    }
}

impl fmt::Display for Action {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verb, path, text) = match self {
            Self::Run(words) => return write!(formatter, "  run `{}`", words.join(" ")),
            Self::Add(path, text) => ("add to", path, text),
            Self::Write(path, text) => ("write", path, text),
        };
        write!(formatter, "  {verb} {}:\n    {}", path.display(), text.replace('\n', "\n    "))
    }
}

fn run(words: &[&str]) -> Action {
    Action::Run(words.iter().map(|word| word.to_string()).collect())
}

fn output(words: &[impl AsRef<str>]) -> Result<String> {
    let program = words[0].as_ref();
    let mut command = Command::new(program);
    command.args(words[1..].iter().map(AsRef::as_ref)).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    let done = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(done.status.success(), "{program}: {}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(String::from_utf8_lossy(&done.stdout).trim().into())
}

fn setting_path(name: &str) -> PathBuf {
    Path::new("/proc/sys").join(name.replace('.', "/"))
}

fn setting(name: &str) -> String {
    fs::read_to_string(setting_path(name)).unwrap_or_default().trim().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_cannot_add_to_a_profile() {
        assert!(
            apparmor_profile("/usr/bin/warmfork".as_ref()).unwrap().contains(" /usr/bin/warmfork ")
        );
        for path in ["/home/**/warmfork", "/a b/warmfork", "/a\n}\n/warmfork"] {
            assert!(apparmor_profile(path.as_ref()).is_err(), "{path}");
        }
    }
}
