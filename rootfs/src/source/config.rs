//! An image's configuration: what it runs on, and how its programs expect to be started.

use serde::{Deserialize, Serialize};
use warmfork_registry::Platform;

use super::Job;
use crate::Error;

/// This CPU, by its name in Go, which OCI uses.
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// A Dockerfile's `ENV`, `WORKDIR`, `USER`, `ENTRYPOINT` and `CMD`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageConfig {
    /// Each name appears once.
    pub env: Vec<(String, String)>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
}

/// Go writes `null` for whatever is empty.
#[derive(Deserialize)]
pub(super) struct ConfigFile {
    os: Option<String>,
    architecture: Option<String>,
    config: Option<Execution>,
    rootfs: Option<RootFs>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Execution {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

impl ConfigFile {
    /// Refuses an image that this host cannot run.
    pub fn parse(job: &Job, json: &[u8]) -> Result<Self, Error> {
        let file: Self = serde_json::from_slice(json)
            .map_err(|cause| job.refuse(format!("its configuration is malformed: {cause}")))?;
        let platform = Platform {
            os: given(file.os.clone()).unwrap_or("linux".into()),
            architecture: given(file.architecture.clone()).unwrap_or(ARCHITECTURE.into()),
            variant: None,
        };
        if runs_here(&platform) {
            Ok(file)
        } else {
            Err(wrong_platform(job, &platform.to_string()))
        }
    }

    /// The digest of each layer once it is decompressed.
    pub fn diff_ids(&self) -> &[String] {
        self.rootfs.as_ref().and_then(|rootfs| rootfs.diff_ids.as_deref()).unwrap_or_default()
    }

    pub fn into_config(self) -> ImageConfig {
        let execution = self.config.unwrap_or_default();
        let mut env: Vec<(String, String)> = Vec::new();
        let settings = execution.env.iter().flatten().filter_map(|line| line.split_once('='));
        for (name, value) in settings.filter(|(name, _)| !name.is_empty()) {
            env.retain(|(earlier, _)| earlier != name);
            env.push((name.into(), value.into()));
        }
        // `ENTRYPOINT [""]` is how a Dockerfile clears its base's.
        let entrypoint = execution.entrypoint.filter(|words| *words != [""]);
        ImageConfig {
            env,
            workdir: given(execution.working_dir),
            user: given(execution.user),
            entrypoint: entrypoint.unwrap_or_default(),
            cmd: execution.cmd.unwrap_or_default(),
        }
    }
}

fn given(field: Option<String>) -> Option<String> {
    field.filter(|value| !value.is_empty())
}

pub(super) fn runs_here(platform: &Platform) -> bool {
    platform.os == "linux"
        && [ARCHITECTURE, std::env::consts::ARCH].contains(&&*platform.architecture)
}

pub(super) fn wrong_platform(job: &Job, offered: &str) -> Error {
    job.refuse(format!(
        "it is for {offered}, and this host runs linux/{ARCHITECTURE}. Choose another tag, or \
         build it with `--platform linux/{ARCHITECTURE}`"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(json: &str) -> ImageConfig {
        serde_json::from_str::<ConfigFile>(json).unwrap().into_config()
    }

    #[test]
    fn nulls_and_empty_strings_mean_unset() {
        let fields =
            r#"{"Env": null, "User": "", "WorkingDir": "", "Entrypoint": [""], "Cmd": null}"#;
        assert_eq!(read(&format!(r#"{{"config": {fields}}}"#)), ImageConfig::default());
        assert_eq!(
            read(r#"{"config": null, "rootfs": {"diff_ids": null}}"#),
            ImageConfig::default()
        );
    }

    #[test]
    fn the_last_setting_of_a_variable_wins() {
        let env = read(r#"{"config": {"Env": ["A=1", "BARE", "B=", "A=x=y"]}}"#).env;
        assert_eq!(env, [("B".into(), "".into()), ("A".into(), "x=y".into())]);
    }
}
