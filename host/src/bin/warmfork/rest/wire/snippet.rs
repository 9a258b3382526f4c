use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;
use warmfork::SnippetResult;

use super::Ending;

/// With any of these, the reply is `application/x-ndjson`. Each line has an `event`: `call` for each
/// call, which `POST /v1/calls/{id}` answers, and at last `result` or `error`.
#[derive(Default, Deserialize, ToSchema)]
pub struct NamedCallbacks {
    /// The names of functions that the code awaits.
    #[serde(default)]
    pub callbacks: Vec<String>,
    /// The names of functions that it calls without `await`.
    #[serde(default)]
    pub sync_callbacks: Vec<String>,
}

impl NamedCallbacks {
    pub fn has_any(&self) -> bool {
        !self.callbacks.is_empty() || !self.sync_callbacks.is_empty()
    }
}

#[derive(Serialize, ToSchema)]
pub struct CallEvent {
    pub id: String,
    pub name: String,
    pub args: Vec<Value>,
    pub kwargs: Map<String, Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Answer {
    /// What the callback returns. The default is null.
    #[serde(default)]
    pub result: Value,
    /// Or the name of a kind of failure. The code gets `RuntimeError("bridge_error:<Kind>")`.
    pub error: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ToolSource {
    #[serde(default)]
    pub name: String,
    pub source: String,
}

/// How snippets run. A field that is not known is refused.
#[derive(Deserialize, ToSchema)]
pub struct SnippetSettings {
    /// Globals, as JSON values: at most 16 MiB, 10,000 nodes and 16 levels.
    #[serde(default, alias = "extra_vars")]
    pub vars: BTreeMap<String, Value>,
    /// Python that runs before the snippet, in order.
    #[serde(default)]
    pub tool_sources: Vec<ToolSource>,
    /// `auto`, the default, or the one rung to use.
    pub rung: Option<String>,
    /// Raises the daemon's floor: `process`, `container` or `microvm`.
    pub min_isolation: Option<String>,
    /// Forks this snapshot, on its own rung, in place of a default one.
    pub snapshot_tag: Option<String>,
    /// Modules that the parent must have imported. One that has is found, or else built.
    #[serde(default)]
    pub preload: Vec<String>,
    /// From 1 to 600. The default is 30 on `monty` and `wasm`, and else 120.
    pub timeout_secs: Option<u64>,
    /// From 64 to 65,536.
    pub memory_mib: Option<u64>,
}

#[derive(Deserialize, ToSchema)]
pub struct RunRequest {
    /// Python, in which top-level `await` is legal. At most 2 MiB, with the tools.
    pub code: String,
    #[serde(flatten)]
    pub settings: SnippetSettings,
    #[serde(flatten)]
    pub named: NamedCallbacks,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: Map<String, Value>,
}

#[derive(Serialize, ToSchema)]
pub struct RunReply {
    /// Up to 512 KiB, then `[output truncated]` if there was more, then any `error`.
    stdout: String,
    /// `execution_error:<Class>: <message> (line <n>)`.
    error: Option<String>,
    /// Empty: a snippet's own assignments die with it.
    updated_vars: BTreeMap<String, Value>,
    /// What it gave to `FINAL_VAR`, by name, and under `__FINAL__` the last of those names.
    reported: BTreeMap<String, Value>,
    /// The last of those values.
    answer: Option<Value>,
    /// `sandbox_exec_timeout`, `host_tool_timeout`, `model_generated_bad_code` or `sandbox_escalated`.
    label: Option<&'static str>,
    /// The rungs that were tried first, each with its reason for passing the snippet on.
    passed_by: BTreeMap<&'static str, String>,
    #[serde(flatten)]
    ending: Ending,
}

impl From<SnippetResult> for RunReply {
    fn from(result: SnippetResult) -> Self {
        Self {
            answer: result.answer().cloned(),
            label: result.label(),
            ending: Ending::of(&result.execution).0,
            stdout: result.stdout,
            error: result.error,
            updated_vars: result.updated_vars,
            reported: result.execution.reported,
            passed_by: result.passed_by.into_iter().collect(),
        }
    }
}

#[derive(Deserialize, ToSchema)]
pub struct FanOutRequest {
    #[serde(default)]
    pub query: String,
    /// From 1 to 1,000.
    pub snippets: Vec<String>,
    /// The results of the retrieval.
    pub candidates: Option<Vec<Value>>,
    /// Or the name of a callback, which is called once with `query`, and returns them.
    pub retriever: Option<String>,
    /// The rung to try first.
    pub preferred: Option<String>,
    /// The default is `candidates`.
    pub candidate_var: Option<String>,
    /// The default is 1, and the most is 256.
    pub max_concurrency: Option<usize>,
    /// The pages of `/kv` to share, in place of the candidates. An empty list turns sharing off.
    pub kv_page_keys: Option<Vec<String>>,
    #[serde(flatten)]
    pub settings: SnippetSettings,
    #[serde(flatten)]
    pub named: NamedCallbacks,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: Map<String, Value>,
}
