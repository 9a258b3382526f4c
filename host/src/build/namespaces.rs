//! A snapshot for the `forkserver` and `container` rungs: an image, and the modules to import. It
//! stores no memory, as its parent is started anew wherever it is first forked.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use warmfork_snapshots::{Base, Captured, Change, Cpu, Machine, Naming, Origin, Snapshot};

use super::Build;
use crate::controller::Core;
use crate::guest::Identity;
use crate::namespaces::Purpose;
use crate::{Error, Rung};

/// A layer cannot be empty.
const BLANK_BYTES: u64 = 4096;

impl Core {
    pub(super) async fn build_in_namespaces(
        &self,
        build: Arc<Build>,
        rung: Rung,
    ) -> Result<Snapshot, Error> {
        let (image, progress) = (self.import_image(build.clone()).await?, build.progress.clone());
        let tree = self.image_folder(image.clone(), move |step| progress(step)).await?;
        (build.progress)(&format!("warming {} on the {rung} rung", build.tag));
        let trial = async {
            let parent = self
                .launch_parent(rung, Some(tree), Purpose::Snippets, build.preload.clone())
                .await?;
            let identity = Identity::named(self.new_id("build"));
            self.start_in_namespaces(&parent, &identity, u64::from(build.memory_mib) << 20).await
        };
        trial.await.map_err(|error| {
            Error::new(error.code(), format!("cannot build {}: {error}", build.tag))
        })?;

        let machine = Machine {
            engine: rung.to_string(),
            engine_version: env!("CARGO_PKG_VERSION").into(),
            agent_protocol: warmfork_protocol::VERSION,
            host_kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            cpu: Cpu { vendor: std::env::consts::ARCH.into(), features: Vec::new(), tsc_khz: 0 },
            vcpus: 0,
            memory_mib: build.memory_mib,
            preload: build.preload.clone(),
            launch: Default::default(),
        };
        let created_at_unix = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.snapshots
            .with_store(move |store| {
                let unchanged = |bytes| {
                    store.draft(bytes).map(|draft| Change { draft, runs: Default::default() })
                };
                let captured = Captured {
                    origin: Origin { created_at_unix, ..Origin::default() },
                    machine,
                    state: store.draft(0)?,
                    memory: unchanged(BLANK_BYTES)?,
                    disk: unchanged(image.bytes())?,
                    base: Base::Image(image),
                };
                store.publish(&Naming::durable(&build.tag), captured)
            })
            .await
    }
}
