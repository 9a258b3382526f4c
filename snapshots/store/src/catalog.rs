//! The embedded database: tags, the blobs that each needs, and which files match their digests.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use rusqlite::types::FromSql;
use rusqlite::{Connection, Params, Row, TransactionBehavior};

use crate::error::failed_to;
use crate::manifest::Manifest;
use crate::{Error, lock};

/// "WFRK".
const APPLICATION_ID: i64 = 0x5746_524b;
const VERSION: i64 = 2;
const SCHEMA: &str = "
    CREATE TABLE tags (
        tag TEXT PRIMARY KEY, id TEXT NOT NULL UNIQUE, parent TEXT, linked INTEGER NOT NULL,
        manifest BLOB NOT NULL);
    CREATE INDEX tags_by_parent ON tags (parent);
    CREATE TABLE refs (name TEXT, tag TEXT, PRIMARY KEY (name, tag)) WITHOUT ROWID;
    CREATE INDEX refs_by_tag ON refs (tag);
    CREATE TABLE stamps (stamp TEXT PRIMARY KEY, digest TEXT NOT NULL);
    CREATE INDEX stamps_by_digest ON stamps (digest);
    CREATE TABLE records (kind TEXT, name TEXT, body TEXT NOT NULL, PRIMARY KEY (kind, name));";

/// Two connections, so that a fork never waits for a write to reach the disk.
#[derive(Debug)]
pub(crate) struct Catalog {
    reader: Mutex<Connection>,
    writer: Mutex<Connection>,
    log: PathBuf,
}

/// What a write survives once it returns.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Survives {
    Kill,
    PowerLoss,
}

/// A connection, with statements that are prepared once.
pub(crate) struct Sql<'a>(&'a Connection);

impl Catalog {
    /// The caller keeps other processes from opening it at the same moment.
    pub fn open(path: &Path) -> Result<Self, Error> {
        keep_private(path)?;
        let connect = || {
            let connection = Connection::open(path)?;
            connection.set_prepared_statement_cache_capacity(32);
            connection.busy_timeout(Duration::from_secs(60)).map(|()| connection)
        };
        let writer = connect()?;
        match writer.pragma_query_value(None, "user_version", |row| row.get(0))? {
            0 => writer.execute_batch(&format!(
                "PRAGMA journal_mode = WAL; BEGIN; {SCHEMA}
                 PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}; COMMIT;"
            ))?,
            VERSION => {}
            ..VERSION => return Err(Error::Unreleased(path.into())),
            _ => return Err(Error::TooNew(path.display().to_string())),
        }
        Ok(Self {
            reader: connect()?.into(),
            writer: writer.into(),
            log: path.with_extension("db-wal"),
        })
    }

    pub fn read<T>(&self, work: impl FnOnce(Sql) -> Result<T, Error>) -> Result<T, Error> {
        work(Sql(&lock(&self.reader)))
    }

    /// Does all of `work`, or none of it.
    pub fn write<T>(
        &self,
        survives: Survives,
        work: impl FnOnce(&Sql) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut writer = lock(&self.writer);
        let level = if survives == Survives::PowerLoss { "FULL" } else { "NORMAL" };
        writer.pragma_update(None, "synchronous", level)?;
        let transaction = writer.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let result = work(&Sql(&transaction))?;
        Ok(transaction.commit().map(|()| result)?)
    }

    /// Makes every write so far durable. SQLite locks no part of its log, so closing it drops none.
    pub fn sync(&self) -> Result<(), Error> {
        File::open(&self.log).and_then(|log| log.sync_data()).map_err(failed_to("sync", &self.log))
    }

    /// The digest that a file had when it last had this stamp, or this staged name.
    pub fn digest_of(&self, stamp: &str) -> Result<Option<String>, Error> {
        self.read(|sql| sql.value("SELECT digest FROM stamps WHERE stamp = ?", [stamp]))
    }

    pub fn add_stamp(&self, stamp: &str, digest: &str) -> Result<(), Error> {
        let statement = "INSERT OR REPLACE INTO stamps VALUES (?, ?)";
        self.write(Survives::Kill, |sql| sql.change(statement, [stamp, digest]).map(drop))
    }

    pub fn remove_stamps(&self, digest: &str) -> Result<(), Error> {
        let statement = "DELETE FROM stamps WHERE digest = ?";
        self.write(Survives::Kill, |sql| sql.change(statement, [digest]).map(drop))
    }

    /// Whether a tag needs this blob, by this name or by one that it was staged under.
    pub fn is_referenced(&self, name: &str) -> Result<bool, Error> {
        let query = "SELECT 1 FROM refs WHERE name = ?1 UNION ALL
                     SELECT 1 FROM stamps JOIN refs ON name = stamp WHERE digest = ?1 LIMIT 1";
        Ok(self.read(|sql| sql.value::<i64>(query, [name]))?.is_some())
    }
}

impl Sql<'_> {
    pub fn rows<T>(
        &self,
        query: &str,
        params: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>, Error> {
        Ok(self.0.prepare_cached(query)?.query_map(params, read)?.collect::<Result<_, _>>()?)
    }

    pub fn column<T: FromSql>(&self, query: &str, params: impl Params) -> Result<Vec<T>, Error> {
        self.rows(query, params, |row| row.get(0))
    }

    pub fn value<T: FromSql>(&self, query: &str, params: impl Params) -> Result<Option<T>, Error> {
        Ok(self.column(query, params)?.pop())
    }

    /// Returns whether any row changed.
    pub fn change(&self, statement: &str, params: impl Params) -> Result<bool, Error> {
        Ok(self.0.prepare_cached(statement)?.execute(params)? > 0)
    }

    pub fn set_record(&self, kind: &str, name: &str, body: Option<&str>) -> Result<(), Error> {
        let changed = match body {
            Some(body) => self.change("REPLACE INTO records VALUES (?, ?, ?)", [kind, name, body]),
            None => self.change("DELETE FROM records WHERE kind = ? AND name = ?", [kind, name]),
        };
        changed.map(drop)
    }

    /// Makes `tag` need the blobs of `manifest`, and no others. Returns those that it let go of.
    pub fn set_refs(&self, tag: &str, manifest: Option<&Manifest>) -> Result<Vec<String>, Error> {
        let old: Vec<String> = self.column("SELECT name FROM refs WHERE tag = ?", [tag])?;
        let new = manifest.map(Manifest::names).unwrap_or_default();
        for name in new.iter().filter(|name| !old.iter().any(|old| old == *name)) {
            self.change("INSERT INTO refs VALUES (?, ?)", [name, tag])?;
        }
        let dropped: Vec<_> = old.into_iter().filter(|name| !new.contains(&**name)).collect();
        for name in &dropped {
            self.change("DELETE FROM refs WHERE name = ? AND tag = ?", [name, tag])?;
        }
        Ok(dropped)
    }
}

/// It holds recipes' variables and paused sandboxes' secrets. SQLite gives its logs the same mode.
fn keep_private(path: &Path) -> Result<(), Error> {
    // One that exists is not opened: closing it would drop this process's locks on it.
    match File::options().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        made => return made.map(drop).map_err(failed_to("make", path)),
    }
    for file in ["db", "db-wal", "db-shm"].map(|ending| path.with_extension(ending)) {
        let found = fs::symlink_metadata(&file);
        if found.is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o077 != 0) {
            fs::set_permissions(&file, Permissions::from_mode(0o600))
                .map_err(failed_to("restrict another user's", &file))?;
        }
    }
    Ok(())
}
