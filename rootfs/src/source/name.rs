//! How a user names where an image comes from.

use std::fmt;
use std::path::{Path, PathBuf};

use warmfork_registry::Reference;

use crate::Error;

/// With no tag or registry, these are files that lack their `./`, and not names on Docker Hub.
const FILE_ENDINGS: [&str; 6] = [".tar", ".tar.gz", ".tgz", ".tar.zst", ".ext4", ".img"];

/// Where an image comes from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    Registry(Reference),
    OciLayout {
        path: PathBuf,
        tag: Option<String>,
    },
    OciArchive {
        path: PathBuf,
        tag: Option<String>,
    },
    DockerArchive {
        path: PathBuf,
        name: Option<String>,
    },
    /// Any of the three above, a folder, a tarball or an ext4 file. Its content tells which.
    Path(PathBuf),
}

impl Source {
    /// Reads a registry reference, which may start with `docker://`, `oci:DIR[:TAG]`,
    /// `oci-archive:FILE[:TAG]`, `docker-archive:FILE[:NAME]`, or a path that starts with `/`, `./`
    /// or `../`. It looks at no file.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let refuse = |why: &str| Error::BadImage { name: format!("{text:?}"), why: why.into() };
        if text.starts_with('/') || matches!(text.split('/').next(), Some("." | "..")) {
            return Ok(Self::Path(text.into()));
        }
        let (transport, rest) = text.split_once(':').unwrap_or_default();
        let (path, tag) = rest.split_once(':').unwrap_or((rest, ""));
        let (path, tag) = (PathBuf::from(path), (!tag.is_empty()).then(|| tag.to_owned()));
        match transport {
            "oci" | "oci-archive" | "docker-archive" if path.as_os_str().is_empty() => {
                Err(refuse("a path must follow the colon"))
            }
            "oci" => Ok(Self::OciLayout { path, tag }),
            "oci-archive" => Ok(Self::OciArchive { path, tag }),
            "docker-archive" => Ok(Self::DockerArchive { path, name: tag }),
            "docker-daemon" | "containers-storage" => Err(refuse(
                "warmfork talks to no daemon. Run `docker save -o image.tar NAME`, and give \
                 ./image.tar",
            )),
            "" if text.starts_with('~') || FILE_ENDINGS.iter().any(|end| text.ends_with(end)) => {
                Err(refuse("a path starts with /, ./ or ../, and a name like this needs its tag"))
            }
            _ => Ok(Self::Registry(text.strip_prefix("docker://").unwrap_or(text).parse()?)),
        }
    }

    pub fn path(path: PathBuf) -> Self {
        Self::Path(path)
    }

    /// The same source, with a relative path taken to start at `folder`.
    pub fn relative_to(&self, folder: &Path) -> Self {
        let mut source = self.clone();
        match &mut source {
            Self::Registry(_) => {}
            Self::OciLayout { path, .. }
            | Self::OciArchive { path, .. }
            | Self::DockerArchive { path, .. }
            | Self::Path(path) => *path = folder.join(&path).components().collect(),
        }
        source
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (transport, path, tag) = match self {
            Self::Registry(reference) => return reference.fmt(f),
            Self::OciLayout { path, tag } => ("oci:", path, tag),
            Self::OciArchive { path, tag } => ("oci-archive:", path, tag),
            Self::DockerArchive { path, name } => ("docker-archive:", path, name),
            Self::Path(path)
                if path.has_root() || path.starts_with(".") || path.starts_with("..") =>
            {
                ("", path, &None)
            }
            Self::Path(path) => ("./", path, &None),
        };
        write!(f, "{transport}{}", path.display())?;
        tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_is_read_and_its_path_follows_the_recipe() {
        for (given, meant) in [
            ("python:3.12", "docker.io/library/python:3.12"),
            ("docker://ghcr.io/a/b", "ghcr.io/a/b:latest"),
            ("docker:27", "docker.io/library/docker:27"),
            ("oci:layout:v1", "oci:/recipe/layout:v1"),
            ("oci-archive:/a.tar", "oci-archive:/a.tar"),
            ("docker-archive:a.tar:host:5000/b:1", "docker-archive:/recipe/a.tar:host:5000/b:1"),
            ("./a:b", "/recipe/a:b"),
            ("../a", "/recipe/../a"),
            (".", "/recipe"),
        ] {
            let source = Source::parse(given).unwrap().relative_to(Path::new("/recipe"));
            assert_eq!(source.to_string(), meant);
        }
    }

    #[test]
    fn common_mistakes_get_their_fix() {
        for (given, fix) in [
            ("rootfs.tar.gz", "./"),
            ("docker-daemon:a:1", "docker save"),
            ("oci:", "path must follow"),
            ("https://ghcr.io/a", "scheme"),
            ("Python", "lower-case"),
        ] {
            let error = Source::parse(given).unwrap_err();
            assert!(error.to_string().contains(fix), "{error}");
            assert_eq!(error.kind(), crate::ErrorKind::BadInput);
        }
    }
}
