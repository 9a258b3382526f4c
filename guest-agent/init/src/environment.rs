//! What a program starts with: our defaults, under the sandbox's setting, under its own.

use std::collections::BTreeMap;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::{fs, io};

use warmfork_protocol::{SEARCH_PATH, Setting};

use crate::user::User;

#[derive(Clone, Default)]
pub struct Environment {
    pub sandbox_id: String,
    pub setting: Setting,
    /// Without a VM there is one user, who owns every file and whom the agent already is.
    pub has_many_users: bool,
}

/// For one program.
pub struct Surroundings {
    pub variables: BTreeMap<String, String>,
    pub workdir: String,
    /// Whom to become, if anyone.
    pub user: Option<User>,
}

impl Environment {
    pub fn surroundings(&self, own: &Setting) -> io::Result<Surroundings> {
        let user = own.user.as_ref().or(self.setting.user.as_ref());
        let user = user.map(|spec| User::find(spec)).transpose()?;
        if let Some(asked) = own.user.as_ref().filter(|_| !self.has_many_users) {
            let only = self.setting.user.as_deref().unwrap_or("root");
            if user.as_ref().map(|user| user.uid) != Some(User::find(only)?.uid) {
                return Err(io::Error::other(format!(
                    "cannot act as {asked:?}: without a VM, the only user is {only:?}"
                )));
            }
        }
        let home = user.as_ref().map_or("/root", |user| &user.home);
        let defaults = [("PATH", SEARCH_PATH), ("HOME", home)];
        let mut variables = BTreeMap::from(defaults.map(|(name, text)| (name.into(), text.into())));
        variables.extend(self.names());
        variables.extend(self.setting.env.clone());
        variables.extend(own.env.clone());
        let mut workdir = PathBuf::from("/");
        workdir.extend(self.setting.workdir.iter().chain(&own.workdir));
        let workdir = workdir.to_string_lossy().into_owned();
        Ok(Surroundings { variables, workdir, user: user.filter(|_| self.has_many_users) })
    }

    /// Takes a child's name and variables. Returns what a running interpreter has to set.
    pub fn renew(&mut self, id: &str, added: &BTreeMap<String, String>) -> Vec<(String, String)> {
        id.clone_into(&mut self.sandbox_id);
        self.setting.env.extend(added.clone());
        let names =
            self.names().into_iter().filter(|(name, _)| !self.setting.env.contains_key(name));
        names.chain(added.clone()).collect()
    }

    /// Makes the working directory if the image lacks it, as Docker does.
    pub fn make_workdir(&self) -> io::Result<()> {
        let Surroundings { workdir, user, .. } = self.surroundings(&Setting::default())?;
        if !Path::new(&workdir).is_dir() {
            fs::create_dir_all(&workdir)
                .map_err(|error| io::Error::other(format!("cannot make {workdir}: {error}")))?;
            user.map_or(Ok(()), |user| chown(&workdir, Some(user.uid), Some(user.gid)))?;
        }
        Ok(())
    }

    fn names(&self) -> [(String, String); 2] {
        ["HOSTNAME", "WARMFORK_SANDBOX_ID"].map(|name| (name.into(), self.sandbox_id.clone()))
    }
}

impl Surroundings {
    pub fn find_program(&self, name: &str) -> Option<String> {
        if name.contains('/') {
            return Some(name.to_owned());
        }
        let folders = self.variables.get("PATH")?.split(':');
        let mut paths = folders.map(|folder| Path::new(&self.workdir).join(folder).join(name));
        let found = paths.find(|path| {
            fs::metadata(path).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
        });
        found?.into_os_string().into_string().ok()
    }
}
