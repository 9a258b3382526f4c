//! Fleets of `forkserver` workers, each in its own network namespace, on a real etcd and a real S3 server.

mod api;
mod capacity;
mod losses;
mod manual;
mod network;
mod regions;
mod services;
mod start_up;
mod storage;
mod tags;
mod volumes;
mod world;
