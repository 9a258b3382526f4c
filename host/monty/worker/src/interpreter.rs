//! Takes one job through the scan and through Monty.

use std::mem::ManuallyDrop;

use jiter::JsonValue;
use monty::{FunctionCall, MontyRun, RunProgress};
use monty_types::{
    CompileOptions, ExcType, ExtFunctionResult, MontyException, MontyObject, NameLookupResult,
    PrintWriter, ResourceLimits, ResourceTracker,
};
use ruff_python_ast::Stmt;
use ruff_text_size::Ranged;
use warmfork_monty_wire::{Job, Outcome};

use crate::bridge::Bridge;
use crate::program::{Program, line_at, reserved_inputs};
use crate::scan::{self, Findings};
use crate::shims::{self, CALL_ASYNC, CALL_SYNC, CHECK_CAUGHT, NOTE_WAIT};
use crate::stdout::Stdout;
use crate::{allocator, errors, json};

type Step = Result<RunProgress, MontyException>;

/// Builds Monty's lazy tables once, for every child.
pub fn warm() {
    let code = "import json, re\nprint(json.dumps({'a': re.findall(r'\\w+', f'{6 * 7}')}))";
    let _ = MontyRun::new(code.into(), "", Vec::new(), CompileOptions::default())
        .and_then(|run| run.run(Vec::new(), ResourceTracker::default(), PrintWriter::Disabled));
}

pub fn run(job: &Job, stdout: &mut Stdout) -> Outcome {
    let Ok(context) = JsonValue::parse(job.context.as_bytes(), true) else {
        return Outcome::lacks("a way to read these variables", None);
    };
    if let Some(feature) = scan::gap_in_text(job.source) {
        return Outcome::lacks(feature, None);
    }
    // Dropping a tree recurses, as deep as the tree goes.
    let parsed = match ruff_python_parser::parse_module(job.source) {
        Ok(parsed) => ManuallyDrop::new(parsed),
        Err(error) => return errors::of_parsing(job, &error),
    };
    let body = &parsed.syntax().body[..];
    let variables = match json::field(&context, "vars") {
        Some(JsonValue::Object(variables)) => variables.as_slice(),
        _ => &[],
    };
    let stubs = stubs(&context);
    let given = variables.iter().map(|(name, _)| &**name).chain(stubs.iter().map(|stub| stub.0));
    let found = match scan::scan(body, given.collect()) {
        Ok(found) => found,
        Err(gap) => {
            let feature = errors::clip(&gap.feature, 256);
            return Outcome::lacks(feature, Some(line_at(job.source, gap.at)));
        }
    };
    allocator::set_has_eager_iterators(found.has_eager_iterators);

    let mut program = assemble(job, body, &found, &stubs);
    let used = variables.iter().filter(|(name, _)| found.names.contains(&**name));
    let mut inputs: Vec<_> =
        used.map(|(name, value)| (name.to_string(), json::to_object(value))).collect();
    let mut text = program.text();
    if wanted_expression(job, body).is_none() {
        // Monty would copy out the whole value of a last expression.
        text += "\nNone";
    }
    inputs.extend(reserved_inputs(&text));
    let token = json::field(&context, "token").and_then(json::text).unwrap_or("");
    let mut waiting_line = None;
    execute(job, text, inputs, Bridge::new(token), stdout, &mut waiting_line)
        .unwrap_or_else(|error| errors::of_running(job, &program, &found, waiting_line, &error))
}

fn wanted_expression<'a>(job: &Job, body: &'a [Stmt]) -> Option<&'a Stmt> {
    body.last().filter(|last| job.wants_value && last.is_expr_stmt())
}

/// Each callback's name, and whether it is async.
fn stubs<'a>(context: &'a JsonValue) -> Vec<(&'a str, bool)> {
    let mut stubs = Vec::new();
    for (form, is_async) in [("async", true), ("sync", false)] {
        if let Some(JsonValue::Array(names)) = json::field(context, form) {
            stubs.extend(names.iter().filter_map(json::text).map(|name| (name, is_async)));
        }
    }
    stubs
}

fn assemble<'a>(
    job: &Job<'a>,
    body: &[Stmt],
    found: &Findings,
    stubs: &[(&str, bool)],
) -> Program<'a> {
    let mut program = Program::new(job.source);
    for (name, is_async) in stubs.iter().filter(|(name, _)| found.names.contains(name)) {
        program.add_shim(&if *is_async { shims::async_stub(name) } else { shims::sync_stub(name) });
    }
    for (shim, is_needed) in [
        (shims::GUARD, !found.handlers.is_empty()),
        (shims::REAL, !found.roots.is_empty()),
        (shims::ROUND, found.unbound.contains("round")),
        (shims::SUM, found.unbound.contains("sum")),
    ] {
        program.add_shim(if is_needed { shim } else { "" });
    }
    for handler in &found.handlers {
        program.guard(handler);
    }
    if let Some(last) = wanted_expression(job, body) {
        program.pass_through("_warmfork_repr", last.range());
    }
    for root in &found.roots {
        program.pass_through("_warmfork_real", *root);
    }
    for wait in &found.top_level_waits {
        program.note_wait(*wait);
    }
    program
}

fn execute(
    job: &Job,
    text: String,
    inputs: Vec<(String, MontyObject)>,
    mut bridge: Bridge,
    stdout: &mut Stdout,
    waiting_line: &mut Option<u32>,
) -> Result<Outcome, MontyException> {
    let (names, values) = inputs.into_iter().unzip();
    let options = CompileOptions { assert_message_annotations: false.into() };
    // The kernel enforces the limit. With this, Monty does not even start on a result too large.
    let limits = ResourceLimits::default().max_memory(job.memory_bytes as usize);
    let mut print = PrintWriter::Callback(stdout);
    let run = MontyRun::new(text, job.file_name, names, options)?;
    let mut progress = run.start(values, ResourceTracker::new(limits), print.reborrow())?;
    loop {
        let print = print.reborrow();
        progress = match progress {
            RunProgress::Complete(value) => return Ok(done(value, job.output_bytes)),
            RunProgress::OsCall(_) => return Ok(Outcome::lacks("access to the system", None)),
            RunProgress::NameLookup(lookup) => lookup.resume(NameLookupResult::Undefined, print),
            RunProgress::FunctionCall(call) => match call.function_name.as_str() {
                CALL_ASYNC | CALL_SYNC => call_back(call, &mut bridge, print),
                CHECK_CAUGHT => check_caught(call, bridge.has_fired(), print),
                NOTE_WAIT => {
                    if let [MontyObject::Int(line)] = call.args[..] {
                        *waiting_line = line.try_into().ok();
                    }
                    call.resume(MontyObject::None, print)
                }
                unknown => {
                    let result = ExtFunctionResult::NotFound(unknown.into());
                    call.resume(result, print)
                }
            },
            RunProgress::ResolveFutures(futures) => match bridge.next_answer() {
                Some((call, answer)) if futures.pending_call_ids().contains(&call) => {
                    let is_ok = MontyObject::Bool(answer.is_ok());
                    let pair = vec![is_ok, answer.unwrap_or_else(MontyObject::String)];
                    futures.resume(vec![(call, MontyObject::Tuple(pair).into())], print)
                }
                // Its task has been cancelled.
                Some(_) => Ok(RunProgress::ResolveFutures(futures)),
                None => return Ok(Outcome::lacks("a way to finish this wait", None)),
            },
        }?;
    }
}

fn call_back(call: FunctionCall, bridge: &mut Bridge, print: PrintWriter) -> Step {
    let request = call.args.as_slice().try_into().expect("only the stubs can name this function");
    match bridge.start(call.call_id, request) {
        Err(error) => call.resume(error, print),
        Ok(()) if call.function_name == CALL_ASYNC => call.resume_pending(print),
        Ok(()) => match bridge.answer_to(call.call_id) {
            Ok(result) => call.resume(result, print),
            Err(error) => call.resume(MontyException::runtime_error(error), print),
        },
    }
}

/// Once CPython can no longer take over, a handler gets the benefit of the doubt.
fn check_caught(call: FunctionCall, has_called_back: bool, print: PrintWriter) -> Step {
    let [MontyObject::Exception { exc_type: class, arg }] = call.args.as_slice() else {
        return call.resume(MontyObject::None, print);
    };
    let message = arg.as_deref().unwrap_or("");
    let error = match *class {
        class if errors::is_surely_gap(class, message) => MontyException::new(class, arg.clone()),
        _ if has_called_back => return call.resume(MontyObject::None, print),
        ExcType::KeyError if !errors::looks_like_text(message) => {
            let message = "a KeyError's key that is no text is not supported";
            MontyException::new(ExcType::NotImplementedError, Some(message.into()))
        }
        class if errors::may_be_gap(class, message) => MontyException::new(class, arg.clone()),
        _ => return call.resume(MontyObject::None, print),
    };
    call.abort(error, print)
}

fn done(value: MontyObject, limit: usize) -> Outcome {
    let MontyObject::String(mut value) = value else {
        return Outcome::Done { value: String::new(), is_cut: false };
    };
    let is_cut = value.len() > limit;
    value.truncate(value.floor_char_boundary(limit));
    Outcome::Done { value, is_cut }
}
