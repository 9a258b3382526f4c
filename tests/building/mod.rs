//! Builds and packs, tested the same way on each rung that has snapshots.

pub mod images;
pub mod packs;
pub mod recipes;
#[path = "../../rootfs/registry/tests/support/registry.rs"]
pub mod registry;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use warmfork_tests::{Api, Finish, Finished, scratch, tool, variable, warmfork};

/// Calls `$consumer` with its own arguments, and then each test as `module::name,`.
#[macro_export]
macro_rules! building_tests {
    ($consumer:ident $(, $argument:ident)?) => {
        $consumer! {
            $($argument,)?
            images::an_images_settings_apply_and_its_start_command_is_inherited,
            images::an_image_with_no_shell_works,
            recipes::a_change_rebuilds_only_what_follows_it,
            recipes::python_runs_as_the_recipes_user_with_its_modules,
            recipes::rest_follows_equal_builds_which_run_once,
            recipes::a_build_killed_in_a_step_leaves_the_cache_whole,
            packs::a_snapshot_forks_from_its_pack_alone,
        }
    };
}

pub struct Workshop<'a> {
    pub api: &'a Api,
    pub data_dir: &'a Path,
    pub rung: &'static str,
    /// For `microvm`.
    pub engine: Option<&'static str>,
    /// Gives the tag of the default Python snapshot.
    pub python: &'a dyn Fn() -> String,
}

impl Workshop<'_> {
    pub fn is_microvm(&self) -> bool {
        self.engine.is_some()
    }

    /// One that no other rung or engine uses.
    pub fn tag(&self, name: &str) -> String {
        format!("{name}-{}", self.engine.unwrap_or(self.rung))
    }

    pub fn command_in(&self, data_dir: &Path, arguments: &[&str]) -> Command {
        let mut command = warmfork(data_dir, arguments);
        command.env("WARMFORK_MIN_ISOLATION", "process");
        command.env("WARMFORK_ENGINE", self.engine.unwrap_or("auto"));
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        self.command_in(self.data_dir, arguments)
    }

    pub fn build(&self, tag: &str, arguments: &[&str]) -> Finished {
        self.command(&[&["build", "--tag", tag, "--rung", self.rung], arguments].concat()).finish()
    }

    /// Of busybox alone. It is built once, and is not deleted.
    pub fn busybox(&self) -> String {
        let tag = self.tag("busybox");
        self.build(&tag, &[&["--image", &test_image("busybox")], SMALL].concat()).ok();
        tag
    }

    pub fn info(&self, tag: &str) -> Value {
        self.api.get(&format!("/v1/snapshots/{tag}/info")).json(200)
    }

    #[track_caller]
    pub fn delete(&self, tags: &[&str]) {
        for tag in tags {
            self.api.delete(&format!("/v1/snapshots/{tag}")).json(204);
        }
    }
}

pub const SMALL: &[&str] = &["--memory", "128", "--vcpus", "1"];

pub fn test_image(name: &str) -> String {
    format!("oci:{}:{name}", variable("WARMFORK_TEST_IMAGES"))
}

/// The busybox image with these options of `umoci config`, and its source.
pub fn configured_busybox(options: &[&str]) -> (TempDir, String) {
    let (folder, original) = (scratch(), PathBuf::from(variable("WARMFORK_TEST_IMAGES")));
    fs::create_dir_all(folder.path().join("blobs/sha256")).unwrap();
    let blobs = fs::read_dir(original.join("blobs/sha256")).unwrap().map(Result::unwrap);
    let small = blobs.filter(|blob| blob.metadata().unwrap().len() < 4 << 20);
    let small = small.map(|blob| Path::new("blobs/sha256").join(blob.file_name()));
    for name in small.chain(["index.json".into(), "oci-layout".into()]) {
        fs::write(folder.path().join(&name), fs::read(original.join(name)).unwrap()).unwrap();
    }
    let image = format!("{}:busybox", folder.path().display());
    tool("umoci", &[&["config", "--image", &image], options].concat());
    (folder, format!("oci:{image}"))
}

/// A folder with these files.
pub fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = scratch();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    folder
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}
