//! Packages to install from: a tarball, a Debian package, a wheel and an npm package. Each has the binary.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use crate::process::Run;
use crate::test::tools;
use crate::{cargo, machine, say};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const ARCH: &str = std::env::consts::ARCH;
const GENERATED: [(&[&str], &str); 4] = [
    (&["man"], "share/man/man1/warmfork.1"),
    (&["completions", "bash"], "share/bash-completion/completions/warmfork"),
    (&["completions", "zsh"], "share/zsh/site-functions/_warmfork"),
    (&["completions", "fish"], "share/fish/vendor_completions.d/warmfork.fish"),
];
const UNITS: [&str; 2] = ["warmfork.service", "warmfork-sandboxes.service"];

#[derive(clap::Args)]
pub struct Args {
    /// Package this binary, in place of a new release build
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

pub fn main(args: Args) -> Result<u8> {
    let binary = args.binary.map_or_else(cargo::build_warmfork, Ok)?;
    let Packages { tarball, debian, wheel, npm } =
        make(&binary, &cargo::target_dir().join("dist"))?;
    [tarball, debian, wheel, npm].iter().for_each(|file| println!("{}", file.display()));
    Ok(0)
}

pub struct Packages {
    pub tarball: PathBuf,
    pub debian: PathBuf,
    pub wheel: PathBuf,
    pub npm: PathBuf,
}

struct Workshop<'a> {
    folder: &'a Path,
    /// `bin/` and `share/`, as under `/usr`.
    prefix: PathBuf,
    /// The version that the binary was linked with, and so needs.
    glibc: String,
    output: &'a Path,
}

pub fn make(binary: &Path, output: &Path) -> Result<Packages> {
    machine::ensure_programs(&[("dpkg-deb", "dpkg"), ("strip", "binutils")])?;
    fs::create_dir_all(output)?;
    let folder = tempfile::tempdir_in(output)?;
    let glibc = Command::new("getconf").arg("GNU_LIBC_VERSION").read()?;
    let workshop = Workshop {
        folder: folder.path(),
        prefix: folder.path().join(format!("warmfork-{VERSION}")),
        glibc: glibc.trim().trim_start_matches("glibc ").into(),
        output,
    };
    workshop.fill_prefix(binary)?;
    say!("packing warmfork {VERSION}, for glibc {}", workshop.glibc);
    Ok(Packages {
        tarball: workshop.tarball()?,
        debian: workshop.debian()?,
        wheel: workshop.wheel()?,
        npm: workshop.npm()?,
    })
}

impl Workshop<'_> {
    fn fill_prefix(&self, binary: &Path) -> Result<()> {
        let own = with_folder(self.prefix.join("bin/warmfork"))?;
        Command::new("strip").arg(binary).arg("-o").arg(&own).succeed()?;
        for (arguments, path) in GENERATED {
            fs::write(
                with_folder(self.prefix.join(path))?,
                Command::new(&own).args(arguments).read()?,
            )?;
        }
        for name in ["README.md", "CONTRIBUTING.md", "docs", "packaging/needrestart.conf"] {
            copy(&source(name), &self.prefix.join("share/doc/warmfork").join(name))?;
        }
        let unit = |name| {
            copy(
                &source("packaging").join(name),
                &self.prefix.join("lib/systemd/system").join(name),
            )
        };
        UNITS.into_iter().try_for_each(unit)
    }

    fn tarball(&self) -> Result<PathBuf> {
        let file = self.output.join(format!("warmfork-{VERSION}-{ARCH}-linux.tar.gz"));
        let mut tar = Command::new("tar");
        tar.args(["--owner=0", "--group=0", "--sort=name", "-czf"])
            .arg(&file)
            .arg("-C")
            .arg(self.folder);
        tar.arg(self.prefix.file_name().unwrap_or_default()).succeed().map(|()| file)
    }

    fn debian(&self) -> Result<PathBuf> {
        let (root, architecture) = (self.folder.join("debian"), names_of_arch()?.0);
        copy(&self.prefix, &root.join("usr"))?;
        let zsh = root.join("usr/share/zsh");
        fs::rename(zsh.join("site-functions"), zsh.join("vendor-completions"))?;
        copy(
            &source("packaging/needrestart.conf"),
            &root.join("etc/needrestart/conf.d/warmfork.conf"),
        )?;
        copy(&source("packaging/debian"), &root.join("DEBIAN"))?;
        let control = fs::read_to_string(root.join("DEBIAN/control"))?;
        let control = control.replace("@VERSION@", VERSION).replace("@GLIBC@", &self.glibc);
        fs::write(root.join("DEBIAN/control"), control.replace("@ARCHITECTURE@", architecture))?;
        fs::set_permissions(root.join("DEBIAN"), fs::Permissions::from_mode(0o755))?;
        let file = self.output.join(format!("warmfork_{VERSION}_{architecture}.deb"));
        let mut build = Command::new("dpkg-deb");
        build
            .args(["--root-owner-group", "-Zzstd", "--build"])
            .arg(root)
            .arg(&file)
            .quietly()
            .map(|()| file)
    }

    /// The Python SDK's own wheel, with the binary as its script.
    fn wheel(&self) -> Result<PathBuf> {
        let (tools, folder) = (tools::wheel_tools()?, self.folder.join("wheel"));
        let run = |module: &str, arguments: &[&str], path: &Path| {
            Command::new(&tools)
                .args(["-m", module])
                .args(arguments)
                .arg(path)
                .current_dir(&folder)
                .quietly()
        };
        fs::create_dir(&folder)?;
        run("flit_core.wheel", &["--outdir", "."], &source("sdk/python"))?;
        let name = format!("warmfork-{VERSION}");
        run("wheel", &["unpack"], format!("{name}-py3-none-any.whl").as_ref())?;
        let data = folder.join(&name).join(format!("{name}.data"));
        copy(&self.prefix.join("bin"), &data.join("scripts"))?;
        copy(&self.prefix.join("share"), &data.join("data/share"))?;
        let tag = format!("py3-none-manylinux_{}_{ARCH}", self.glibc.replace('.', "_"));
        let description = folder.join(&name).join(format!("{name}.dist-info/WHEEL"));
        fs::write(&description, fs::read_to_string(&description)?.replace("py3-none-any", &tag))?;
        run("wheel", &["pack", "--dest-dir", &self.output.to_string_lossy()], name.as_ref())?;
        Ok(self.output.join(format!("{name}-{tag}.whl")))
    }

    /// The TypeScript SDK's own package, with the binary.
    fn npm(&self) -> Result<PathBuf> {
        tools::build_typescript()?;
        let folder = self.folder.join("npm");
        copy(&self.prefix, &folder)?;
        copy(&source("sdk/typescript/dist"), &folder.join("dist"))?;
        let mut package: Value =
            serde_json::from_slice(&fs::read(source("sdk/typescript/package.json"))?)?;
        let fields = package.as_object_mut().context("package.json is not an object")?;
        fields.retain(|name, _| !["scripts", "devDependencies"].contains(&name.as_str()));
        package["files"] = json!(["bin", "dist", "share"]);
        package["bin"] = json!({"warmfork": "bin/warmfork"});
        package["man"] = json!([GENERATED[0].1]);
        (package["os"], package["cpu"]) = (json!(["linux"]), json!([names_of_arch()?.1]));
        fs::write(folder.join("package.json"), format!("{package:#}\n"))?;
        let mut pack = Command::new("npm");
        pack.args(["pack", "--pack-destination"]).arg(self.output).current_dir(folder).quietly()?;
        Ok(self.output.join(format!("warmfork-{VERSION}.tgz")))
    }
}

/// Debian's and Node's.
fn names_of_arch() -> Result<(&'static str, &'static str)> {
    match ARCH {
        "x86_64" => Ok(("amd64", "x64")),
        "aarch64" => Ok(("arm64", "arm64")),
        other => bail!("there are no packages for {other}"),
    }
}

fn source(path: &str) -> PathBuf {
    cargo::workspace().join(path)
}

fn with_folder(path: PathBuf) -> Result<PathBuf> {
    path.parent().map(fs::create_dir_all).transpose()?;
    Ok(path)
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    Command::new("cp").arg("-rT").arg(from).arg(with_folder(to.into())?).succeed()
}
