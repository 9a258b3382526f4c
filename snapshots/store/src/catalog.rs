//! The embedded database: tags, and which files are known to match their digests.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension, Params, types::FromSql};

use crate::Error;

/// "WFRK".
const APPLICATION_ID: i64 = 0x5746_524b;
const VERSION: i64 = 1;

#[derive(Debug)]
pub(crate) struct Catalog(Mutex<Connection>);

impl Catalog {
    /// The caller keeps other processes from opening it at the same moment.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let connection = Connection::open(path)?;
        connection.busy_timeout(Duration::from_secs(60))?;
        let version: i64 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version > VERSION {
            return Err(Error::TooNew(path.display().to_string()));
        }
        if version == 0 {
            connection.execute_batch(&format!(
                "PRAGMA journal_mode = WAL;
                 BEGIN;
                 CREATE TABLE tags (tag TEXT PRIMARY KEY, manifest BLOB NOT NULL);
                 CREATE TABLE stamps (stamp TEXT PRIMARY KEY, digest TEXT NOT NULL);
                 PRAGMA application_id = {APPLICATION_ID};
                 PRAGMA user_version = {VERSION};
                 COMMIT;"
            ))?;
        }
        connection.pragma_update(None, "synchronous", "FULL")?;
        Ok(Self(Mutex::new(connection)))
    }

    pub fn manifest(&self, tag: &str) -> Result<Option<Vec<u8>>, Error> {
        self.value("SELECT manifest FROM tags WHERE tag = ?", [tag])
    }

    /// Every tag with its manifest, in order.
    pub fn manifests(&self) -> Result<Vec<(String, Vec<u8>)>, Error> {
        let connection = self.connection();
        let mut query = connection.prepare_cached("SELECT tag, manifest FROM tags ORDER BY tag")?;
        let rows = query.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    /// Returns whether the tag was free.
    pub fn add_tag(&self, tag: &str, manifest: &[u8]) -> Result<bool, Error> {
        self.change("INSERT OR IGNORE INTO tags VALUES (?, ?)", (tag, manifest))
    }

    /// Returns whether the tag was there.
    pub fn remove_tag(&self, tag: &str) -> Result<bool, Error> {
        self.change("DELETE FROM tags WHERE tag = ?", [tag])
    }

    /// The digest that a file had when it last had this stamp.
    pub fn digest_at(&self, stamp: &str) -> Result<Option<String>, Error> {
        self.value("SELECT digest FROM stamps WHERE stamp = ?", [stamp])
    }

    pub fn add_stamp(&self, stamp: &str, digest: &str) -> Result<(), Error> {
        self.change("INSERT OR REPLACE INTO stamps VALUES (?, ?)", [stamp, digest]).map(drop)
    }

    pub fn remove_stamps(&self, digest: &str) -> Result<(), Error> {
        self.change("DELETE FROM stamps WHERE digest = ?", [digest]).map(drop)
    }

    fn value<T: FromSql>(&self, query: &str, params: impl Params) -> Result<Option<T>, Error> {
        Ok(self
            .connection()
            .prepare_cached(query)?
            .query_row(params, |row| row.get(0))
            .optional()?)
    }

    fn change(&self, statement: &str, params: impl Params) -> Result<bool, Error> {
        Ok(self.connection().prepare_cached(statement)?.execute(params)? > 0)
    }

    fn connection(&self) -> MutexGuard<'_, Connection> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
