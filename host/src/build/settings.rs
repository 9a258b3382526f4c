//! An image's or a base's settings, under a build's own.

use std::path::Path;

use warmfork_protocol::SEARCH_PATH;

use super::Build;
use crate::launch::{Launch, check_env};
use crate::{Error, Exec, shell};

pub(super) fn overridden(inherited: Launch, build: &Build) -> Result<Launch, Error> {
    let mut launch = inherited.clone();
    let earlier = |name: &str| {
        inherited.env.get(name).cloned().or((name == "PATH").then(|| SEARCH_PATH.into()))
    };
    for (own_name, text) in &build.env {
        let beside = |name: &str| build.env.get(name).filter(|_| name != own_name);
        let known = |name: &str| beside(name).map(|text| expand(text, &earlier)).or(earlier(name));
        launch.env.insert(own_name.clone(), expand(text, &known));
    }
    let workdir = build.workdir.as_ref().map(|path| within(inherited.workdir.as_deref(), path));
    launch.workdir = workdir.or(launch.workdir);
    launch.user = build.user.clone().or(launch.user);
    launch.language = build.language.or(launch.language);
    if let Some(argv) = &build.start {
        (launch.entrypoint, launch.cmd, launch.ready) = (argv.clone(), Vec::new(), None);
    }
    if let Some(cmd) = &build.cmd {
        if launch.entrypoint.len() == 3 && launch.entrypoint.starts_with(&shell("")[..2]) {
            return Err(Error::invalid(
                "the start command is a shell script, which takes no arguments: give a whole \
                 `start` in place of `cmd`",
            ));
        }
        launch.cmd.clone_from(cmd);
    }
    launch.ready = build.ready.clone().or(launch.ready);
    if let Some(timeout) = build.ready_timeout {
        let lacks = || Error::invalid("a ready timeout needs a ready check: give one");
        launch.ready.as_mut().ok_or_else(lacks)?.timeout_secs = timeout.as_secs();
    }
    launch.has_finished = false;
    check_env(&launch.env)?;
    let command = launch.start_command();
    if !command.is_empty() {
        let wrong = |error| Error::invalid(format!("the start command is wrong: {error}"));
        Exec::new(command).check().map_err(wrong)?;
    }
    Ok(launch)
}

pub(super) fn within(workdir: Option<&str>, path: &str) -> String {
    Path::new(workdir.unwrap_or("/")).join(path).to_string_lossy().into_owned()
}

/// Puts in each `$NAME` and `${NAME}` that is known, and leaves all else as it is.
fn expand(text: &str, known: &dyn Fn(&str) -> Option<String>) -> String {
    let mut parts = text.split('$');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |done, part| {
        let bare_end = part.find(|it: char| !it.is_ascii_alphanumeric() && it != '_');
        let braced = part.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let (name, rest) = braced.unwrap_or(part.split_at(bare_end.unwrap_or(part.len())));
        match known(name) {
            Some(value) => done + &value + rest,
            None => done + "$" + part,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_variables_are_expanded_and_all_else_stays_text() {
        let image = Launch { env: [("PATH".into(), "/bin".into())].into(), ..Launch::default() };
        let build = Build::new("t").env("PATH", "$VENV/bin:$PATH").env("VENV", "/v");
        let build = build.env("SECRET", "pa$$word${NO}$").env("IN", "${VENV}x");
        let env = overridden(image, &build).unwrap().env;
        assert_eq!(
            [&env["PATH"], &env["SECRET"], &env["IN"]],
            ["/v/bin:/bin", "pa$$word${NO}$", "/vx"]
        );
    }

    #[test]
    fn arguments_for_a_script_are_refused() {
        let build = Build::new("t").start(shell("echo")).cmd(["lost"]);
        assert!(overridden(Launch::default(), &build).unwrap_err().to_string().contains("`cmd`"));
    }
}
