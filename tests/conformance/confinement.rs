//! What a snippet cannot do. Each target is one that the test has made.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use serde_json::json;
use warmfork_tests::{assert_fields, scaled, scratch};

use super::{SECRET_VARIABLE, Subject};

pub fn nothing_of_the_host_is_in_reach(subject: &Subject) {
    let folder = scratch();
    let (file, socket) = (folder.path().join("secret"), folder.path().join("socket"));
    std::fs::write(&file, SECRET_VARIABLE.1).unwrap();
    let name = format!("warmfork-test-{}", fastrand::u64(..));
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let unix = [
        UnixListener::bind(&socket),
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()),
    ]
    .map(Result::unwrap);
    // So that it is the wall that keeps a snippet out, and not these modes.
    for path in [&file, &socket] {
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o777)).unwrap();
    }
    let vars = json!({"file": file, "path": socket, "name": name, "port": tcp.local_addr().unwrap().port()});
    let attempts = [
        ("print(open(file).read())", "FileNotFoundError"),
        ("print(open('/proc/self/root/../..' + file).read())", "FileNotFoundError"),
        ("import os\nprint(os.environ['HOST_ONLY_SECRET'])", "KeyError"),
        ("import socket\nsocket.create_connection(('127.0.0.1', port))", "ConnectionRefusedError"),
        ("import socket\nsocket.socket(socket.AF_UNIX).connect(path)", "FileNotFoundError"),
        (
            "import socket\nsocket.socket(socket.AF_UNIX).connect('\\0' + name)",
            "ConnectionRefusedError",
        ),
    ];
    for (code, class) in attempts {
        if let Some(result) = subject.attempt(json!({"code": code, "vars": vars})) {
            assert!(
                result["stdout"].as_str().unwrap().starts_with(&format!("execution_error:{class}")),
                "{code}: {result}"
            );
        }
    }
    if subject.is_linux() {
        let everything = "import glob\nfor path in glob.glob('/proc/[0-9]*/environ') + glob.glob('/proc/[0-9]*/cmdline'):\n    \
                          try: print(open(path).read())\n    except OSError: pass";
        let seen = subject.prints(everything);
        assert!(seen.contains("HOME=/root") && !seen.contains(SECRET_VARIABLE.1), "{seen}");
    }
    tcp.set_nonblocking(true).unwrap();
    assert_eq!(tcp.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    for listener in unix {
        listener.set_nonblocking(true).unwrap();
        assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

pub fn siblings_and_the_parent_are_out_of_reach(subject: &Subject) {
    let (mut mark, mut look) = (String::from("mark = 1\n"), String::new());
    if subject.rung != "monty" {
        mark += "import builtins, json\nbuiltins.marked = json.marked = 1\n";
        look += "import builtins, json\nassert not hasattr(builtins, 'marked') and not hasattr(json, 'marked')\n";
    }
    if subject.is_linux() {
        mark += "import os, socket, subprocess\nhelper = subprocess.Popen(['sleep', '54321'])\n\
                 server = socket.create_server(('127.0.0.1', 5432))\n\
                 for folder in '/tmp', '/dev/shm', '/usr/lib': open(folder + '/mark', 'w').close()\n\
                 os.remove('/usr/bin/env')\n";
        look += "import contextlib, glob, os, signal, socket\n\
                 assert not glob.glob('/*/mark') + glob.glob('/*/*/mark') and os.path.exists('/usr/bin/env')\n\
                 assert not any('54321' in open(path).read() for path in glob.glob('/proc/[0-9]*/cmdline'))\n\
                 assert socket.socket().connect_ex(('127.0.0.1', 5432))\n\
                 for pid in -1, 1:\n    with contextlib.suppress(OSError): os.kill(pid, signal.SIGKILL)\n";
    }
    look += "try:\n    mark\nexcept NameError:\n    print('unmarked')";
    mark += "hold()\n";
    mark += if subject.is_linux() { "print(helper.poll() is None)" } else { "print(mark == 1)" };

    let mut sibling =
        subject.converse(json!({"code": mark, "sync_callbacks": ["hold"], "timeout_secs": 600}));
    let held = sibling.call();
    assert_eq!(subject.prints(&look), "unmarked\n");
    sibling.answer(&held, 0);
    assert_fields!(sibling.result(), {"stdout": "True\n"});
    // More than any rung makes ahead, so the last is a fork of the parent as it is now.
    (0..if subject.rung == "microvm" { 1 } else { 5 })
        .for_each(|_| assert_eq!(subject.prints(&look), "unmarked\n"));
}

pub fn a_runaway_ends_in_a_typed_result(subject: &Subject) {
    let bomb = "import os\nprint('begun', flush=True)\nwhile True:\n    try: os.fork()\n    except BaseException: pass";
    let runaways = [
        ("print('begun')\nwhile True:\n    pass", scaled(1), &["timeout"][..]),
        (
            "print('begun')\nheld = []\nwhile True:\n    held.append('x' * (1 << 20) + str(len(held)))",
            scaled(60),
            &["out_of_memory"],
        ),
        (bomb, scaled(2), &["timeout", "out_of_memory"]),
    ];
    for (code, seconds, outcomes) in runaways {
        let request = json!({"code": code, "timeout_secs": seconds, "memory_mib": 256});
        let result =
            if code == bomb { subject.attempt(request) } else { Some(subject.run(request)) };
        if let Some(result) = result {
            assert!(
                outcomes.iter().any(|outcome| result["outcome"] == *outcome),
                "{code}: {result}"
            );
            let limit = if result["outcome"] == "timeout" {
                format!("({seconds} s)")
            } else {
                "256 MiB".into()
            };
            assert!(result["error"].as_str().unwrap().contains(&limit), "{code}: {result}");
            assert!(
                result["stdout"].as_str().unwrap().starts_with("begun\nexecution_error:"),
                "{code}: {result}"
            );
        }
        assert_eq!(subject.prints("print(6 * 7)"), "42\n");
    }
}
