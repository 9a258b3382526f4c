//! The tools. Each is a REST route, whose description gives the tool its arguments.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::rest::fields::{DESCRIPTION, resolve};

pub struct Tool {
    pub name: &'static str,
    pub method: &'static str,
    pub route: &'static str,
    description: &'static str,
}

/// Arguments that need a stream of replies, or that only forkd's clients send.
const LEFT_OUT: [&str; 12] = [
    "stream",
    "callbacks",
    "sync_callbacks",
    "follow",
    "wait",
    "diff",
    "live",
    "measure_diff",
    "per_child_netns",
    "prewarm",
    "live_fork",
    "hugepages",
];

macro_rules! tools {
    ($($name:ident: $method:ident $route:literal $description:literal,)+) => {
        pub const TOOLS: &[Tool] = &[$(Tool {
            name: stringify!($name), method: stringify!($method), route: $route, description: $description,
        }),+];
    };
}

tools! {
    list_snapshots: get "/v1/snapshots" "List the snapshots that sandboxes can be forked from. graph_sandbox's `warm` builds a default one.",
    delete_snapshot: delete "/v1/snapshots/{tag}" "Delete a snapshot. Its sandboxes run on.",
    create_sandboxes: post "/v1/sandboxes" "Fork `n` isolated sandboxes from a snapshot. They have no network unless `network` allows it.",
    list_sandboxes: get "/v1/sandboxes" "List sandboxes, with their status and labels.",
    update_sandbox: patch "/v1/sandboxes/{id}" "Change a sandbox's labels, its time to live, or when it pauses.",
    delete_sandbox: delete "/v1/sandboxes/{id}" "Delete a sandbox, with all that is in it.",
    exec: post "/v1/sandboxes/{id}/exec" "Run a program and wait for it. For a shell line, use args [\"sh\", \"-c\", LINE].",
    run_cell: post "/v1/sandboxes/{id}/cells" "Run Python as in a notebook. Variables stay between cells. Plots come back as images.",
    interrupt: post "/v1/sandboxes/{id}/interrupt" "Stop the Python code that runs, and keep its variables.",
    read_file: get "/v1/sandboxes/{id}/files" "Read a file of up to 1 MiB: as `content`, or if it is not text as `content_base64`.",
    write_file: put "/v1/sandboxes/{id}/files" "Write a file, and make its parents.",
    list_files: get "/v1/sandboxes/{id}/files/list" "List a folder.",
    stat_file: get "/v1/sandboxes/{id}/files/stat" "Describe a file, a folder or a link.",
    move_file: post "/v1/sandboxes/{id}/files/move" "Move or rename a file or a folder.",
    remove_file: delete "/v1/sandboxes/{id}/files" "Remove a file, or with `recursive` a folder.",
    start_process: post "/v1/sandboxes/{id}/processes" "Start a program in the background, such as a server.",
    list_processes: get "/v1/sandboxes/{id}/processes" "List background processes.",
    wait_process: get "/v1/sandboxes/{id}/processes/{process}" "Say how a background process stands, after waiting up to `wait_secs` for its end.",
    read_output: get "/v1/sandboxes/{id}/processes/{process}/output" "Read up to 32 KiB of a background process's output from `offset`. Pass `next_offset` to read on.",
    write_stdin: post "/v1/sandboxes/{id}/processes/{process}/stdin" "Write to a background process that was started with `stdin` or `pty`.",
    signal_process: post "/v1/sandboxes/{id}/processes/{process}/signal" "Send a signal, such as TERM or KILL, to a background process.",
    expose_port: post "/v1/sandboxes/{id}/ports" "Make a port of a sandbox reachable on the host.",
    set_network: put "/v1/sandboxes/{id}/network" "Replace what a sandbox may reach.",
    branch_sandbox: post "/v1/sandboxes/{id}/branch" "Snapshot a running microVM's memory, files and processes, to fork or roll back to later.",
    rollback_sandbox: post "/v1/sandboxes/{id}/rollback" "Give a microVM a snapshot's state, in place of its own.",
    pause_sandbox: post "/v1/sandboxes/{id}/pause" "Store a microVM, and free its memory.",
    resume_sandbox: post "/v1/sandboxes/{id}/resume" "Let a paused microVM go on.",
    graph_sandbox: post "/graph/sandbox" "Say how the rungs stand (`status`), ready one (`warm`, with `rung`), or end what is idle (`reap`). It never takes code.",
}

impl Tool {
    pub fn operation(&self) -> &'static Value {
        &DESCRIPTION["paths"][self.route][self.method]
    }

    /// Its parameters that are in `place`, each with the name of its argument.
    pub fn parameters(&self, place: &str) -> impl Iterator<Item = (&'static str, &'static Value)> {
        let all = self.operation()["parameters"].as_array().into_iter().flatten();
        all.filter(move |it| it["in"] == place).map(|it| (argument_name(it), it))
    }

    pub fn takes_bytes(&self) -> bool {
        !self.operation()["requestBody"]["content"]["application/octet-stream"].is_null()
    }

    /// One flat object, with no references, which not every model's client follows.
    pub fn schema(&self) -> Map<String, Value> {
        let (mut properties, mut required) = (Map::new(), Vec::new());
        for (name, parameter) in self.parameters("path").chain(self.parameters("query")) {
            let mut schema = inlined(&parameter["schema"]);
            parameter
                .get("description")
                .into_iter()
                .for_each(|it| schema["description"] = it.clone());
            properties.insert(name.into(), schema);
            required.extend((parameter["required"] == true).then(|| json!(name)));
        }
        for part in crate::rest::fields::parts(
            &self.operation()["requestBody"]["content"]["application/json"]["schema"],
        ) {
            let fields = part["properties"].as_object().into_iter().flatten();
            properties.extend(fields.map(|(name, schema)| (name.clone(), inlined(schema))));
            required.extend(part["required"].as_array().into_iter().flatten().cloned());
        }
        if self.takes_bytes() {
            properties.insert("content".into(), json!({"type": "string"}));
            let binary =
                json!({"type": "string", "description": "In place of `content`, for bytes."});
            properties.insert("content_base64".into(), binary);
        }
        properties.retain(|name, _| !LEFT_OUT.contains(&name.as_str()));
        let fields = [
            ("type", json!("object")),
            ("properties", json!(properties)),
            ("required", json!(required)),
        ];
        fields.into_iter().map(|(key, value)| (key.into(), value)).collect()
    }

    pub fn describe(&self) -> rmcp::model::Tool {
        let mut hints = rmcp::model::ToolAnnotations::new();
        hints.read_only_hint = Some(self.method == "get");
        rmcp::model::Tool::new(self.name, self.description, Arc::new(self.schema()))
            .with_annotations(hints)
    }
}

fn argument_name(parameter: &'static Value) -> &'static str {
    match parameter["name"].as_str().unwrap_or_default() {
        "id" => "sandbox_id",
        "process" => "process_id",
        name => name,
    }
}

fn inlined(schema: &Value) -> Value {
    match resolve(schema) {
        Value::Object(fields) => {
            fields.iter().map(|(key, inner)| (key.clone(), inlined(inner))).collect()
        }
        Value::Array(items) => items.iter().map(inlined).collect(),
        plain => plain.clone(),
    }
}
