//! Files, processes, cells, ports and networks, tested the same way on each rung that has sandboxes.

pub mod cells;
pub mod files;
pub mod network;
pub mod processes;

use std::process::Command;

use serde_json::{Value, json};
use warmfork_tests::Sandbox;

use crate::building::Workshop;

/// Calls `$consumer` with its own arguments, and then each test as `module::name,`.
#[macro_export]
macro_rules! working_tests {
    ($consumer:ident $(, $argument:ident)?) => {
        $consumer! {
            $($argument,)?
            files::files_keep_their_bytes_modes_and_names,
            files::folders_travel_whole_or_fail,
            processes::a_command_takes_a_user_a_folder_and_input,
            processes::a_background_process_is_found_again_and_replayed,
            processes::a_terminal_is_resized_and_interrupted,
            cells::every_cell_gets_one_reply_and_keeps_its_variables,
            network::a_port_is_reached_with_no_network,
            network::egress_is_what_was_allowed,
        }
    };
}

/// With a space, quotes, a newline, what a shell or a URL would expand, and other scripts.
pub const ODD: &str = "a \"b\" 'c'\n$(d) %2F&+#? 名前 ع";

impl Workshop<'_> {
    pub fn sandbox(&self) -> Sandbox {
        self.sandbox_with(json!({}))
    }

    pub fn sandbox_with(&self, mut request: Value) -> Sandbox {
        request["snapshot_tag"] = (self.python)().into();
        self.api.fork_with(request).remove(0)
    }

    /// The command line, as a client of the daemon.
    pub fn client(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(arguments);
        command.env("WARMFORK_URL", self.api.url());
        command
    }
}

pub fn escape(text: &str) -> String {
    text.bytes().map(|byte| format!("%{byte:02X}")).collect()
}

pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::fill(&mut bytes);
    bytes
}
