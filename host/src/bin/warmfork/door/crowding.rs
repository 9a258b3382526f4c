//! Keeps connections, which need no token, from taking the descriptors that sandboxes need.

use std::future::{Ready, ready};
use std::io;
use std::sync::Arc;

use axum::Extension;
use axum::middleware::AddExtension;
use axum_server::accept::Accept;
use futures_util::future::Either;
use rustix::process::{Resource, getrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower::Layer;

/// A connection's service, which lives as long as it does, holds its place.
type Placed<S> = AddExtension<S, Arc<OwnedSemaphorePermit>>;

/// Closes a connection at once if a quarter of the limit on descriptors are open.
#[derive(Clone)]
pub struct Capped<A> {
    inner: A,
    places: Arc<Semaphore>,
}

impl<A> Capped<A> {
    pub fn new(inner: A) -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u32::MAX.into());
        Self { inner, places: Semaphore::new(limit as usize / 4).into() }
    }
}

impl<I, S, A: Accept<I, Placed<S>>> Accept<I, S> for Capped<A> {
    type Stream = A::Stream;
    type Service = A::Service;
    type Future = Either<A::Future, Ready<io::Result<(A::Stream, A::Service)>>>;

    fn accept(&self, stream: I, service: S) -> Self::Future {
        match self.places.clone().try_acquire_owned() {
            Ok(place) => {
                Either::Left(self.inner.accept(stream, Extension(Arc::new(place)).layer(service)))
            }
            Err(_) => Either::Right(ready(Err(io::ErrorKind::ConnectionRefused.into()))),
        }
    }
}
