use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::unix_seconds;

/// Bytes, as they are.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Raw(#[expect(dead_code, reason = "it only describes a body")] Vec<u8>);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct FileQuery {
    /// A relative one starts in the snapshot's working directory.
    pub path: String,
    /// Who acts. The default is the snapshot's user.
    pub user: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct WriteQuery {
    /// Its parents are made if need be.
    pub path: String,
    /// In octal. The default is the old file's, or 644.
    pub mode: Option<String>,
    pub user: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct RemoveQuery {
    pub path: String,
    /// Removes a folder with all that it holds.
    #[serde(default)]
    pub recursive: bool,
    pub user: Option<String>,
}

#[derive(Deserialize, ToSchema)]
pub struct MoveFile {
    pub from: String,
    pub to: String,
    pub user: Option<String>,
}

#[derive(Deserialize, ToSchema)]
pub struct MakeFolder {
    pub path: String,
    /// In octal.
    pub mode: Option<String>,
    pub user: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct FileInfo {
    /// Bytes that are not UTF-8 become U+FFFD.
    pub name: String,
    /// `file`, `folder`, `link` or `other`.
    pub kind: String,
    pub size: u64,
    /// In octal.
    pub mode: String,
    pub uid: u32,
    pub gid: u32,
    pub modified_unix: u64,
    /// Where a link leads.
    pub target: Option<String>,
}

impl From<warmfork::FileInfo> for FileInfo {
    fn from(info: warmfork::FileInfo) -> Self {
        Self {
            name: info.name,
            kind: info.kind.to_string(),
            size: info.size,
            mode: format!("{:o}", info.mode),
            uid: info.uid,
            gid: info.gid,
            modified_unix: unix_seconds(info.modified),
            target: info.target,
        }
    }
}
