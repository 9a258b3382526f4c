//! Tests that the API and the command line keep all that they have had, and that the manual uses them rightly.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use clap::{CommandFactory, Parser};
use serde_json::{Value, json};

use crate::cli::Arguments;
use crate::rest::fields::DESCRIPTION;

const UPDATE: &str = "WARMFORK_UPDATE_INTERFACE";
const SCHEMAS: &str = "/components/schemas/";

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// A line for each fact but prose. A list's items are known by their names, and not their places.
fn facts(path: &str, value: &Value, found: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            for (name, field) in fields {
                let is_prose = field.is_string() && ["description", "summary"].contains(&&**name);
                if !is_prose && path != "/info" {
                    facts(&format!("{path}/{name}"), field, found);
                }
            }
            found.insert(path.into());
        }
        Value::Array(items) => {
            for item in items {
                facts(&format!("{path}[{}]", item["name"].as_str().unwrap_or("")), item, found);
            }
        }
        Value::Object(_) => drop(found.insert(path.into())),
        leaf => drop(found.insert(format!("{path} = {leaf}"))),
    }
}

/// Whether a request's body leads to the schema at `path`, through at most `depth` others.
fn is_in_a_request(path: &str, all: &BTreeSet<String>, depth: usize) -> bool {
    let Some(name) = path.strip_prefix(SCHEMAS) else { return path.contains("/requestBody/") };
    let reference = format!("\"#{SCHEMAS}{}\"", name.split('/').next().unwrap());
    let mut uses = all.iter().filter(|fact| fact.ends_with(&reference));
    depth > 0 && uses.any(|fact| is_in_a_request(fact, all, depth - 1))
}

/// The facts that `now` lacks, and the demands that it adds to what was there.
fn breaks(stored: &Value, now: &Value) -> Vec<String> {
    let [before, after] = [stored, now].map(|value| {
        let mut found = BTreeSet::new();
        facts("", value, &mut found);
        found
    });
    let is_new_demand = |fact: &&String| match fact.split_once("/required") {
        Some((owner, demand)) if demand.starts_with("[]") => {
            before.contains(owner) && is_in_a_request(owner, &after, 8)
        }
        Some((owner, " = true")) => {
            let (parent, _) = owner.split_at(owner.rfind('/').unwrap_or(0));
            before.contains(parent)
        }
        _ => false,
    };
    let lost = before.difference(&after).map(|fact| format!("gone: {fact}"));
    let demanded = after.difference(&before).filter(is_new_demand).map(|it| format!("new: {it}"));
    lost.chain(demanded).collect()
}

fn check_against_copy(name: &str, now: &Value) {
    let (path, text) = (in_project(&format!("host/interface/{name}")), format!("{now:#}\n"));
    let stored = fs::read_to_string(&path).unwrap();
    let broken = breaks(&serde_json::from_str(&stored).unwrap(), now);
    assert!(broken.is_empty(), "this would break released programs:\n{}", broken.join("\n"));
    match std::env::var_os(UPDATE) {
        Some(_) => fs::write(path, text).unwrap(),
        None => assert!(stored == text, "{name} is out of date: run this test with {UPDATE}=1"),
    }
}

fn describe(command: &clap::Command) -> Value {
    let mut described = json!({"aliases": command.get_all_aliases().collect::<Vec<_>>()});
    let positionals =
        command.get_positionals().enumerate().map(|(place, it)| (format!("#{place}"), it));
    let flags = command.get_arguments().filter_map(|flag| {
        let long = flag.get_long().map(|long| format!("--{long}"));
        Some((long.or(flag.get_short().map(|short| format!("-{short}")))?, flag))
    });
    for (name, argument) in positionals.chain(flags) {
        let defaults = argument.get_default_values().iter().map(|it| it.to_string_lossy());
        let choices = argument.get_possible_values().into_iter().map(|it| it.get_name().to_owned());
        let mut fields = json!({
            "action": format!("{:?}", argument.get_action()),
            "short": argument.get_short(),
            "aliases": argument.get_all_aliases(),
            "variable": argument.get_env().map(|it| it.to_string_lossy()),
            "default": defaults.collect::<Vec<_>>(),
            "choices": choices.collect::<Vec<_>>(),
            "required": argument.is_required_set().then_some(true),
        });
        fields.as_object_mut().unwrap().retain(|_, it| !it.is_null() && *it != json!([]));
        described[name] = fields;
    }
    command.get_subcommands().for_each(|inner| described[inner.get_name()] = describe(inner));
    described
}

#[test]
fn the_api_has_all_that_it_had() {
    check_against_copy("openapi.json", &DESCRIPTION);
}

#[test]
fn the_command_line_has_all_that_it_had() {
    Arguments::command().debug_assert();
    check_against_copy("flags.json", &describe(&Arguments::command()));
}

#[test]
fn a_removal_a_change_and_a_new_demand_are_breaks_and_an_addition_is_none() {
    let count = |stored: &Value, change: &dyn Fn(&mut Value)| {
        let mut changed = stored.clone();
        change(&mut changed);
        breaks(stored, &changed).len()
    };
    let with_schema = |name: &str, change: &dyn Fn(&mut Value)| {
        count(&DESCRIPTION, &|all| change(&mut all["components"]["schemas"][name]))
    };
    let demand = |schema: &mut Value| schema["required"].as_array_mut().unwrap().push("x".into());
    assert!(with_schema("Volume", &|it| _ = it["properties"]["name"].take()) > 0);
    assert_eq!(with_schema("Volume", &|it| it["properties"]["name"]["type"] = "integer".into()), 1);
    assert_eq!(["CreateVolume", "Mount", "Volume"].map(|it| with_schema(it, &demand)), [1, 1, 0]);
    assert_eq!(
        with_schema("CreateVolume", &|it| it["properties"]["x"] = json!({"type": "string"})),
        0
    );
    let flags = describe(&Arguments::command());
    assert_eq!(count(&flags, &|it| it["run"]["-n"]["default"] = json!(["2"])), 1);
    assert_eq!(count(&flags, &|it| it["run"]["--x"] = json!({"required": true})), 1);
    assert_eq!(count(&flags, &|it| it["run"]["--x"] = json!({"action": "Set"})), 0);
}

fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(in_project("docs")).unwrap().map(|entry| entry.unwrap().path());
    let all = docs.chain(["README.md", "CONTRIBUTING.md"].map(in_project));
    let pages = all.filter(|path| path.extension().is_some_and(|it| it == "md"));
    pages.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

#[test]
fn every_command_in_the_manual_is_understood() {
    let mut count = 0;
    for (page, text) in pages() {
        let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
        let script = blocks.collect::<String>().replace("\\\n", " ");
        for words in script.lines().filter_map(shlex::split) {
            let commands = words.split(|word| ["&", "&&", "|", ">", "--"].contains(&&**word));
            for command in commands.map(|it| it.strip_prefix(&["sudo".into()]).unwrap_or(it)) {
                if command.first().is_some_and(|program| program == "warmfork") {
                    let given = command.iter().filter(|word| *word != "$fleet");
                    let error = Arguments::try_parse_from(given).err();
                    assert!(error.is_none(), "{}: {}", page.display(), error.unwrap());
                    count += 1;
                }
            }
        }
    }
    assert!(count > 20, "{count}");
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let anchor = |heading: &str| {
        let kept = |it: &char| it.is_alphanumeric() || " -_".contains(*it);
        heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .chars()
            .filter(kept)
            .collect::<String>()
            .replace(' ', "-")
    };
    let mut broken = Vec::new();
    for (page, text) in pages() {
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, place) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_place =
                |text: String| text.lines().any(|it| it.starts_with('#') && anchor(it) == place);
            if !target.exists()
                || !place.is_empty() && !fs::read_to_string(target).is_ok_and(has_place)
            {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
