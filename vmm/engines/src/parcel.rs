//! Descriptors that travel beside a record, which names each by its place.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use serde::{Deserialize, Serialize};

#[derive(Debug, Default)]
pub struct Parcel(pub Vec<OwnedFd>);

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Place(usize);

impl Parcel {
    pub fn add(&mut self, file: impl AsFd) -> io::Result<Place> {
        self.0.push(file.as_fd().try_clone_to_owned()?);
        Ok(Place(self.0.len() - 1))
    }

    pub fn copy<T: From<OwnedFd>>(&self, place: Place) -> io::Result<T> {
        self.0.get(place.0).ok_or(io::ErrorKind::NotFound)?.try_clone().map(T::from)
    }
}
