//! What every rung must do, tested through `POST /v1/run`. Only declared capabilities differ.
//!
//! `rungs` runs these on the four lower rungs, and `guests` on `microvm`, on both engines.

pub mod callbacks;
pub mod confinement;
pub mod snippets;

use serde_json::{Value, json};
use warmfork_tests::{Api, Conversation, Reply, assert_fields, scaled};

/// In the daemon's environment, where no snippet may find it.
pub const SECRET_VARIABLE: (&str, &str) = ("HOST_ONLY_SECRET", "the-host-keeps-this");

/// Calls `$each!` with every test, as `module::name`.
#[macro_export]
macro_rules! conformance_tests {
    ($each:ident $(, $extra:tt)*) => {
        $each! { $($extra,)*
            snippets::variables_and_tools_go_in_and_only_reports_come_out,
            snippets::a_failure_keeps_what_was_printed,
            snippets::output_is_cut_between_characters,
            snippets::the_declared_capabilities_hold,
            snippets::a_fan_out_shares_one_retrieval,
            callbacks::calls_carry_json_both_ways,
            callbacks::sixteen_calls_overlap_and_no_more,
            callbacks::oversized_calls_name_their_limit,
            callbacks::a_caller_who_leaves_ends_the_run,
            confinement::nothing_of_the_host_is_in_reach,
            confinement::siblings_and_the_parent_are_out_of_reach,
            confinement::a_runaway_ends_in_a_typed_result,
        }
    };
}

pub struct Subject<'a> {
    pub api: &'a Api,
    pub rung: &'static str,
    /// The snapshot to fork, if not the rung's default one.
    pub tag: Option<String>,
}

impl Subject<'_> {
    /// Whether its children are whole Linux systems, with numpy.
    fn is_linux(&self) -> bool {
        !matches!(self.rung, "monty" | "wasm")
    }

    fn request(&self, mut body: Value) -> Value {
        body.as_object_mut().unwrap().entry("timeout_secs").or_insert(scaled(30).into());
        (body["rung"], body["snapshot_tag"]) = (self.rung.into(), self.tag.clone().into());
        body
    }

    fn post(&self, body: Value) -> Reply {
        self.api.post("/v1/run", self.request(body))
    }

    #[track_caller]
    fn run(&self, body: Value) -> Value {
        let result = self.post(body).json(200);
        assert_fields!(result, {"rung": self.rung, "updated_vars": {}});
        result
    }

    /// What `code` prints. It must succeed.
    #[track_caller]
    fn prints(&self, code: &str) -> String {
        let result = self.run(json!({"code": code}));
        assert_fields!(result, {"error": null});
        result["stdout"].as_str().unwrap().into()
    }

    /// The result of code that needs an operating system, which a rung without one may reject.
    #[track_caller]
    fn attempt(&self, body: Value) -> Option<Value> {
        let reply = self.post(body);
        if reply.status == 200 || self.is_linux() {
            return Some(reply.json(200));
        }
        reply.refuses(503, "unavailable", "cannot run this code");
        None
    }

    fn converse(&self, body: Value) -> Conversation {
        self.api.converse("/v1/run", self.request(body))
    }
}
