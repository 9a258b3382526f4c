//! Snapshots as files and as OCI artifacts.
