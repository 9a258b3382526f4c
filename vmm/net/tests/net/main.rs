//! Real sockets on a real kernel. Each test that sends anything runs on the made-up host of
//! `tests/clients/outside.py`, once as its root and once as a plain user.

mod credentials;
mod dns;
mod egress;
mod frames;
mod guest;
mod lifecycle;
mod settings;
mod transfers;
mod world;
