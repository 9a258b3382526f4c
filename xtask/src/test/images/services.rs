//! Debian's Node and Postgres, each started as the public image of that name is.

use anyhow::Result;

use super::small_system;
use super::tree::Tree;
use crate::debian::Packages;

pub const NODE_ENTRYPOINT: &str = include_str!("node-entrypoint.sh");
pub const POSTGRES_ENTRYPOINT: &str = include_str!("postgres-entrypoint.sh");

/// Named one by one, since their dependencies would bring LLVM, Perl and Python.
#[rustfmt::skip]
pub const PACKAGES: [&[&str]; 3] = [
    &["libc6", "libgcc-s1", "libicu72", "libssl3", "libstdc++6", "zlib1g"],
    &[
        "nodejs", "libnode108", "libbrotli1", "libc-ares2", "libnghttp2-14", "libuv1",
        "node-acorn", "node-cjs-module-lexer", "node-undici",
    ],
    &[
        "postgresql-15", "postgresql-client-15", "libpq5", "libaudit1", "libcap-ng0", "libcap2",
        "libcom-err2", "libffi8", "libgcrypt20", "libgmp10", "libgnutls30", "libgpg-error0",
        "libgssapi-krb5-2", "libhogweed6", "libidn2-0", "libk5crypto3", "libkeyutils1",
        "libkrb5-3", "libkrb5support0", "libldap-2.5-0", "liblz4-1", "liblzma5", "libnettle8",
        "libp11-kit0", "libpam0g", "libreadline8", "libsasl2-2", "libsystemd0", "libtasn1-6",
        "libtinfo6", "libunistring2", "libxml2", "libzstd1",
    ],
];

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const POSTGRES: &str = "usr/lib/postgresql/15";

pub fn node(tree: &mut Tree, packages: &Packages) -> Result<()> {
    small_system(tree, "node", 1000, "/home/node")?;
    tree.own_folder("home/node", 0o755, 1000)?;
    tree.take_program(packages, "usr/bin/node")?;
    // Debian keeps these parts of Node itself outside its library.
    for part in ["acorn/dist", "acorn-walk/dist", "cjs-module-lexer", "undici/undici-fetch.js"] {
        tree.take(packages, format!("usr/share/nodejs/{part}"))?;
    }
    tree.configure("env", &format!("PATH={DEFAULT_PATH}"));
    start_with(tree, NODE_ENTRYPOINT, "node")
}

pub fn postgres(tree: &mut Tree, packages: &Packages) -> Result<()> {
    small_system(tree, "postgres", 999, "/var/lib/postgresql")?;
    for program in ["initdb", "pg_ctl", "pg_isready", "postgres", "psql"] {
        tree.take_program(packages, &format!("{POSTGRES}/bin/{program}"))?;
    }
    for module in ["dict_snowball", "plpgsql"] {
        tree.take(packages, format!("{POSTGRES}/lib/{module}.so"))?;
    }
    tree.take(packages, "usr/share/postgresql/15")?;
    tree.remove_folder("usr/share/postgresql/15/man")?;
    tree.own_folder("usr/share/zoneinfo", 0o755, 0)?;
    tree.own_folder("docker-entrypoint-initdb.d", 0o755, 0)?;
    tree.own_folder("var/lib/postgresql/data", 0o1777, 999)?;
    // As in the public image, the socket's folder is lost if anything is mounted on /run.
    tree.own_folder("run/postgresql", 0o3777, 999)?;
    tree.link("var/run", "/run")?;
    tree.configure("env", &format!("PATH={DEFAULT_PATH}:/{POSTGRES}/bin"));
    tree.configure("env", "PGDATA=/var/lib/postgresql/data");
    start_with(tree, POSTGRES_ENTRYPOINT, "postgres")
}

fn start_with(tree: &mut Tree, entrypoint: &str, program: &str) -> Result<()> {
    tree.configure("entrypoint", "docker-entrypoint.sh");
    tree.configure("cmd", program);
    tree.link("lib64/ld-linux-x86-64.so.2", "/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2")?;
    tree.write("usr/local/bin/docker-entrypoint.sh", 0o755, entrypoint)
}
