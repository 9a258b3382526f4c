//! Which program evaluates JavaScript, and what it is told in each child.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result};
use serde_json::json;

use crate::boot::AGENT_DIR;

const FORKD_RECIPE: &str = "/etc/forkd-recipe.env";

/// `None` if evals are Python's.
pub fn choose(wants_node: bool, preload: Vec<String>) -> Result<Option<Vec<String>>> {
    let recipe = String::from_utf8_lossy(&fs::read(FORKD_RECIPE).unwrap_or_default()).into_owned();
    let recipe = parse(&recipe);
    let is_node = recipe.get("FORKD_AGENT_LANG") == Some(&"node");
    if let Some(command) = recipe.get("FORKD_WARMUP_CMD").filter(|_| is_node) {
        let unbalanced = || format!("FORKD_WARMUP_CMD in {FORKD_RECIPE} has an open quote");
        return shlex::split(command).with_context(unbalanced).map(Some);
    }
    if !is_node && !wants_node {
        return Ok(None);
    }
    let script = format!("{AGENT_DIR}/evaluator.js");
    fs::write(&script, include_str!("evaluator.js"))?;
    Ok(Some(["node".into(), script].into_iter().chain(preload).collect()))
}

/// A function body that gives a child its variables, and a `Math.random` of its own: V8's cannot
/// be seeded again, so sfc32 takes its place.
pub fn renewal(entropy: Option<[u8; 32]>, variables: &[(String, String)]) -> String {
    let mut code =
        format!("for (const [name, text] of {}) process.env[name] = text;", json!(variables));
    if let Some(entropy) = entropy {
        code += &format!(
            "let [a, b, c, d] = new Int32Array(new Uint8Array({entropy:?}).buffer);
            const next = () => {{
                const t = (a + b + d) | 0;
                [a, b, c, d] = [b ^ (b >>> 9), (c + (c << 3)) | 0, (((c << 21) | (c >>> 11)) + t) | 0, (d + 1) | 0];
                return t >>> 0;
            }};
            Math.random = () => ((next() >>> 5) * 2 ** 26 + (next() >>> 6)) / 2 ** 53;"
        );
    }
    code
}

fn parse(text: &str) -> BTreeMap<&str, &str> {
    let settings =
        text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split_once('='));
    settings.map(|(name, value)| (name.trim(), unquote(value.trim()))).collect()
}

fn unquote(value: &str) -> &str {
    let inside = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or(inside('\'')).unwrap_or(value)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_recipe_is_read_whatever_saved_it() {
        let recipe = super::parse("\u{feff}A = \"x 'y z'\"\r\n# B=1\r\nC='n=1'\r\n");
        assert_eq!((recipe["A"], recipe["C"], recipe.get("B")), ("x 'y z'", "n=1", None));
    }
}
