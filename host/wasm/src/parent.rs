//! The loaded image, and how runs of it are scheduled.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};
use warmfork_snippet::{Failure, Ran, Snippet};

use crate::imports::{self, SandboxPre};
use crate::instance::Instance;
use crate::state::State;
use crate::stop::broken;
use crate::ticker::{Ticker, TickerHandle};
use crate::{engine, payload};

/// A started CPython, of which each run gets a copy.
pub struct Parent {
    image: Arc<Image>,
    turns: Arc<Semaphore>,
    _ticker: Ticker,
}

struct Image {
    linked: SandboxPre<State>,
    library: Arc<File>,
    ticker: TickerHandle,
    /// An instance made ahead, which has run nothing.
    spare: Mutex<Option<Instance>>,
}

type Answer = oneshot::Sender<Result<Ran, Failure>>;

impl Parent {
    /// Blocks. The first use makes and caches the payload, and later ones only check and map it.
    pub fn load(
        cache_dir: &Path,
        progress: &(dyn Fn(&str) + Send + Sync),
    ) -> Result<Self, Failure> {
        let engine = engine::pooled()?;
        let payload = payload::load(&engine, cache_dir, progress)?;
        let linked = imports::linker(&engine)
            .and_then(|linker| linker.instantiate_pre(&payload.component))
            .and_then(SandboxPre::new)
            .map_err(broken("cannot link CPython"))?;
        let (ticker, handle) = Ticker::start(engine).map_err(broken("cannot start a thread"))?;
        let library = Arc::new(payload.library);
        Ok(Self {
            image: Arc::new(Image { linked, library, ticker: handle, spare: Mutex::default() }),
            turns: Arc::new(Semaphore::new(engine::MAX_RUNS as usize)),
            _ticker: ticker,
        })
    }

    /// Runs a snippet on one of tokio's blocking threads. Dropping the future ends the instance.
    ///
    /// A run may have to wait for its turn, and its time limit starts only then.
    pub async fn run(&self, snippet: Snippet) -> Result<Ran, Failure> {
        let turn = self.turns.clone().acquire_owned().await.map_err(broken("cannot queue"))?;
        let (answer, answered) = oneshot::channel();
        let image = self.image.clone();
        tokio::task::spawn_blocking(move || {
            Handle::current().block_on(async {
                image.serve(&snippet, answer).await;
                image.make_spare().await;
            });
            drop(turn);
        });
        answered.await.map_err(broken("the wasm run was lost"))?
    }
}

impl Image {
    async fn serve(&self, snippet: &Snippet, mut answer: Answer) {
        let mut instance = match self.take_instance().await {
            Ok(instance) => instance,
            Err(failure) => return drop(answer.send(Err(failure))),
        };
        let outcome = {
            let _ticking = self.ticker.keep_ticking();
            tokio::select! {
                biased;
                () = answer.closed() => return,
                outcome = instance.run(snippet) => outcome,
            }
        };
        instance.hang_up();
        // The caller does not wait for the instance's memory to be wiped.
        let _ = answer.send(outcome);
    }

    async fn take_instance(&self) -> Result<Instance, Failure> {
        let spare = self.spare().take();
        match spare {
            Some(instance) => Ok(instance),
            None => Instance::new(&self.linked, self.library.clone()).await,
        }
    }

    async fn make_spare(&self) {
        if let Ok(instance) = self.take_instance().await {
            let _surplus = self.spare().replace(instance);
        }
    }

    fn spare(&self) -> MutexGuard<'_, Option<Instance>> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
