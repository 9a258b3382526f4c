//! What a new user meets: errors that say what to do next, and slow work that shows itself.

use std::io::Read;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use warmfork_tests::{Finish, scratch, variable, warmfork};

fn busybox() -> String {
    format!("oci:{}:busybox", variable("WARMFORK_TEST_IMAGES"))
}

#[test]
fn each_first_error_names_its_cause_and_the_next_step() {
    let (daemon, folder) = crate::daemon(|serve, folder| {
        std::fs::write(folder.join("token"), "the-right-token-0123456789").unwrap();
        serve.arg("--token-file").arg(folder.join("token"));
    });
    let run = |arguments: &[&str]| {
        let mut command = warmfork(&folder.path().join("own"), arguments);
        command.env("WARMFORK_MIN_ISOLATION", "process").finish()
    };
    run(&["serve", "--bind", &daemon.address]).fails(1, &["in use", "--bind"]);
    run(&["ls", "--url", &daemon.url(), "--token", "wrong"])
        .fails(1, &["invalid bearer", "WARMFORK_TOKEN"]);
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    run(&["ls", "--url", &format!("http://{closed}")]).fails(1, &["refused", "`warmfork serve`"]);
    run(&["run", "--tag", "tpyo", "-c", "1"])
        .fails(125, &["tpyo not found", "`warmfork snapshots`"]);
    run(&["build", "--tag", "bare", "--rung", "forkserver", "--image", &busybox()]).ok();
    run(&["run", "--tag", "bare", "-c", "1"]).fails(127, &["has no Python", "Fix:"]);
    if !crate::cli::has_virtualisation() {
        run(&["selftest"]).fails(1, &["neither vmx nor svm", "Fix:"]);
        run(&["bench"]).fails(1, &["neither vmx nor svm", "Fix:", "--rungs"]);
    }

    let mut denied = warmfork("/usr/warmfork".as_ref(), &["snapshots"]);
    if rustix::process::geteuid().is_root() {
        let copy = folder.path().join("warmfork");
        std::fs::copy(variable("WARMFORK_BIN"), &copy).unwrap();
        denied = Command::new(copy);
        denied.args(["snapshots", "--data-dir=/usr/warmfork"]).uid(65534).gid(65534);
    }
    denied.finish().fails(1, &["Permission denied", "--data-dir"]);

    let script = r#"mount -t tmpfs -o size=300k none "$1" &&
        exec "$0" build --data-dir "$1" --min-isolation process --rung forkserver --tag t --image "$2""#;
    let mut full = Command::new("unshare");
    full.args([
        if rustix::process::geteuid().is_root() { "-m" } else { "-Urm" },
        "sh",
        "-c",
        script,
    ]);
    full.arg(variable("WARMFORK_BIN")).arg(folder.path().join("own")).arg(busybox());
    full.finish().fails(1, &["No space left", "`warmfork prune`"]);
}

#[test]
fn slow_work_has_a_spinner_on_a_terminal_and_lines_in_a_pipe() {
    // It never answers, so a command waits for as long as the test likes.
    let (folder, silent) = (scratch(), TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("http://{}", silent.local_addr().unwrap());
    let read_until = |stream: &mut dyn Read, wanted: &str| {
        let (mut seen, mut byte) = (Vec::new(), [0]);
        while !String::from_utf8_lossy(&seen).contains(wanted) {
            stream.read_exact(&mut byte).unwrap();
            seen.extend(byte);
        }
        drop(silent.accept().unwrap());
        stream.read_to_end(&mut seen).unwrap();
        String::from_utf8(seen).unwrap()
    };
    let mut piped = warmfork(folder.path(), &["pause", "sb", "--url", &url])
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = read_until(piped.stderr.as_mut().unwrap(), "still storing, after");
    assert!(!piped.wait().unwrap().success() && !lines.contains(['\r', '\x1b']), "{lines:?}");

    let mut terminal = Command::new("python3");
    terminal.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])", &variable("WARMFORK_BIN")]);
    terminal.args(["pause", "sb", "--url", &url]).env("TERM", "xterm").stdin(Stdio::piped());
    let mut terminal = terminal.stdout(Stdio::piped()).spawn().unwrap();
    let shown = read_until(terminal.stdout.as_mut().unwrap(), "storing, ");
    terminal.wait().unwrap();
    let (_, last) = shown.rsplit_once("\x1b[2K").unwrap();
    assert!(last.starts_with("warmfork: cannot reach") && !shown.contains("still"), "{shown:?}");
}
