//! Each case in `cases.txt` is `=== runs` or `=== passes on`, a snippet, `---`, and what CPython
//! prints. One that passes on is a known gap: Monty would fail it, or print something else.

use warmfork_snippet::{Ending, Failure};

use crate::{snippet, start, stdout};

#[tokio::test]
async fn typical_snippets_print_what_cpython_prints_or_are_rejected() {
    let parent = start().await;
    let cases: Vec<_> = include_str!("cases.txt").split("=== ").skip(1).collect();
    assert!(cases.len() > 50);
    let mut wrong = String::new();
    for case in cases {
        let (verdict, rest) = case.split_once('\n').unwrap();
        let (source, expected) = rest.split_once("---\n").unwrap();
        match parent.run(snippet(source)).await {
            Ok(ran) if ran.ending == Ending::Exited(0) && stdout(&ran) == expected => {}
            Err(Failure::Rejected(_)) if verdict == "passes on" => {}
            Ok(ran) => wrong += &format!("\n{source}{expected}{}{:?}\n", stdout(&ran), ran.ending),
            Err(failure) => wrong += &format!("\n{source}{failure:?}\n"),
        }
    }
    assert!(wrong.is_empty(), "{wrong}");
}
