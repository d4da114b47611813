//! Every hog here stops by itself, so that a broken guard fails a test and harms nothing.

use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::process::Command;

use super::*;

static PYTHON: LazyLock<Toolchain> = LazyLock::new(|| Toolchain::find("python3".as_ref()).unwrap());

fn python_job(source: &str, limits: Limits) -> Job {
    Job::new(&PYTHON, &limits).with_arguments(["-c", source])
}

fn python_with(source: &str, limits: Limits) -> Outcome {
    linux::run(&python_job(source, limits), Input::Bytes(b"")).unwrap()
}

fn python(source: &str) -> Outcome {
    python_with(source, Limits { timeout_seconds: 60.0, ..Limits::default() })
}

fn printed(outcome: &Outcome) -> String {
    assert!(outcome.succeeded(), "{}", outcome.summary());
    String::from_utf8_lossy(&outcome.stdout).trim().to_owned()
}

/// The same statement works outside, so it is the sandbox that refuses it.
fn assert_refused(statement: &str) {
    let source = format!("import os, socket\n{statement}");
    let inside = python(&source);
    assert!(inside.summary().contains("Error"), "{statement}: {}", inside.summary());
    let outside = unconfined::run(&python_job(&source, Limits::default()), Input::Bytes(b""));
    assert!(outside.unwrap().succeeded(), "{statement}");
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn an_honest_program_has_its_input_files_threads_and_children() {
    let source = "import subprocess, sys, threading, asyncio, tempfile\n\
        t = threading.Thread(target=print, args=[open('/dev/stdin').read(), open('a/b.txt').read()])\n\
        t.start(); t.join(); asyncio.run(asyncio.sleep(0)); tempfile.TemporaryFile().write(b'x')\n\
        for _ in range(100): subprocess.run('true | true', shell=True, check=True)\n\
        child = subprocess.Popen(['sleep', '20']); child.kill(); print(child.wait(), file=sys.stderr)\n\
        sys.exit(3)";
    let job = Job {
        files: vec![("a/b.txt".into(), "file".into())],
        ..python_job(source, Limits { timeout_seconds: 60.0, ..Limits::default() })
    };
    for run in [linux::run, unconfined::run] {
        let outcome = run(&job, Input::Bytes(b"input")).unwrap();
        assert_eq!(outcome.ending, Ending::Exited(3), "{}", outcome.summary());
        assert_eq!(
            (&outcome.stdout[..], &outcome.stderr[..]),
            (&b"input file\n"[..], &b"-9\n"[..])
        );
    }
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn files_outside_cannot_be_read_or_changed() {
    let outside = tempfile::tempdir().unwrap();
    let (folder, secret) = (outside.path(), outside.path().join("secret"));
    for statement in [
        format!("open({secret:?}).read()"),
        format!("os.listdir({folder:?})"),
        format!("os.symlink({secret:?}, 'link'); open('link').read()"),
        format!("os.link({secret:?}, 'link')"),
        format!("open({secret:?}, 'a')"),
        format!("open({folder:?} + '/new', 'w')"),
        format!("os.truncate({secret:?}, 0)"),
        format!("os.open({secret:?}, os.O_RDONLY | os.O_TRUNC)"),
        format!("os.remove({secret:?})"),
        format!("open('/proc/{}/environ').read()", std::process::id()),
    ] {
        fs::write(&secret, "answer").unwrap();
        assert_refused(&statement);
    }

    let mode = || fs::metadata(&secret).unwrap().permissions().mode();
    let (before, lent) = (mode(), Limits { read_only: vec![folder.into()], ..Limits::default() });
    let source = format!(
        "import os; os.chmod({secret:?}, 0o777); print(open({secret:?}).read(), flush=True)\n\
         try: os.execv({secret:?}, ['x'])\n\
         except OSError: open({secret:?}, 'w')"
    );
    let outcome = python_with(&source, lent);
    assert!(outcome.stdout == b"answer\n" && outcome.summary().contains("PermissionError"));
    assert_eq!((mode(), fs::read_to_string(&secret).unwrap()), (before, "answer".into()));
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn listeners_outside_cannot_be_reached() {
    let folder = tempfile::tempdir().unwrap();
    let (stream, datagram) = (folder.path().join("stream"), folder.path().join("datagram"));
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    let _unix = (UnixListener::bind(&stream).unwrap(), UnixDatagram::bind(&datagram).unwrap());
    let (tcp_port, udp_port) = (tcp.local_addr().unwrap().port(), udp.local_addr().unwrap().port());
    for statement in [
        format!("socket.create_connection(('127.0.0.1', {tcp_port}))"),
        format!("socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {udp_port}))"),
        format!("socket.socket(socket.AF_UNIX).connect({stream:?})"),
        format!("socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {datagram:?})"),
    ] {
        assert_refused(&statement);
    }
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn none_of_our_variables_gets_in() {
    assert!(std::env::var_os("CARGO_MANIFEST_DIR").is_some());
    assert_eq!(
        printed(&python("import os; print(*sorted(os.environ))")),
        "HOME LANG OMP_NUM_THREADS OPENBLAS_NUM_THREADS PATH PYTHONHASHSEED PYTHONINTMAXSTRDIGITS TMPDIR"
    );
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn a_process_outside_cannot_be_signalled() {
    let mut bystander = Command::new("sleep").arg("60").spawn().unwrap();
    let outcome = python(&format!("import os; os.kill({}, 9)", bystander.id()));
    let survived = bystander.try_wait().unwrap().is_none();
    bystander.kill().unwrap();
    bystander.wait().unwrap();
    assert_eq!((outcome.ending, survived), (Ending::SignalledAnOutsider, true));
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn hogs_end_at_their_limits() {
    let limits = Limits {
        timeout_seconds: 60.0,
        memory_mib: 128,
        max_processes: 8,
        disk_mib: 2,
        output_mib: 1,
        read_only: Vec::new(),
    };
    for (source, expected) in [
        ("for _ in range(6): os.fork()", Ending::TooManyProcesses),
        ("for _ in range(40): os.fork() or os._exit(0)", Ending::TooManyProcesses),
        ("for _ in range(12): threading.Timer(20, int).start()", Ending::TooManyProcesses),
        ("os.fork(); os.fork(); held = b'x' * (80 << 20)", Ending::OutOfMemory),
        (
            "m = mmap.mmap(-1, 400 << 20)\nfor _ in range(400): m.write(b'x' * (1 << 20))",
            Ending::OutOfMemory,
        ),
        ("for n in range(20): open(str(n), 'wb').write(b'x' * (1 << 20))", Ending::OutOfDisk),
        ("for _ in range(50_000): print('x' * 1000)", Ending::TooMuchOutput),
    ] {
        let source = format!("import mmap, os, threading, time\n{source}\ntime.sleep(20)");
        let outcome = python_with(&source, limits.clone());
        assert_eq!(outcome.ending, expected, "{source}: {}", outcome.summary());
        assert!(outcome.stdout.len() <= 1 << 20);
    }
    for (source, error) in [
        ("b'x' * (400 << 20)", "MemoryError"),
        ("open('f', 'wb').write(b'x' * (9 << 20))", "too large"),
    ] {
        let outcome = python_with(source, limits.clone());
        assert!(
            outcome.summary().contains(error) || outcome.ending == Ending::OutOfDisk,
            "{outcome:?}"
        );
    }
    assert_eq!(printed(&python_with("print(6 * 7)", limits)), "42");
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn a_loop_ends_at_the_time_limit_with_or_without_the_sandbox() {
    let source = "import signal, time\nsignal.signal(15, signal.SIG_IGN)\nend = time.time() + 30\nwhile time.time() < end: pass";
    let job = python_job(source, Limits { timeout_seconds: 0.3, ..Limits::default() });
    for run in [linux::run, unconfined::run] {
        assert_eq!(run(&job, Input::Bytes(b"")).unwrap().ending, Ending::OutOfTime);
    }
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn a_starved_program_is_not_judged_for_it() {
    // This thread's children inherit its one core. Sessions share a core equally.
    let mut core = rustix::thread::CpuSet::new();
    core.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &core).unwrap();
    let spin = |seconds| format!("while ((SECONDS < {seconds})); do :; done");
    let rival = |_| Command::new("setsid").args(["bash", "-c", &spin(20)]).spawn().unwrap();
    let rivals = Vec::from_iter((0..8).map(rival));

    let limits = Limits { timeout_seconds: 0.8, ..Limits::default() };
    let job =
        Job::new(&Toolchain::system("/bin/bash".into()), &limits).with_arguments(["-c", &spin(2)]);
    let endings = thread::scope(|scope| {
        let runs = [linux::run, unconfined::run].map(|run| {
            let job = &job;
            scope.spawn(move || run(job, Input::Bytes(b"")).unwrap().ending)
        });
        runs.map(|run| run.join().unwrap())
    });
    for mut rival in rivals {
        rival.kill().unwrap();
        rival.wait().unwrap();
    }
    assert_eq!(endings, [Ending::Exited(0); 2]);
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn a_pause_costs_a_program_nothing() {
    let job = python_job("", Limits { timeout_seconds: 0.2, ..Limits::default() });
    let mut clock = clock::Clock::start(&job);
    thread::sleep(std::time::Duration::from_millis(300));
    assert!(!clock.has_run_out(std::iter::empty(), b"").unwrap());
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn processes_share_memory_and_locks_but_not_with_the_machine() {
    let outside = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    assert_refused(&format!("open({:?}, 'r+')", outside.path()));
    assert_refused(&format!("os.remove({:?})", outside.path()));
    let source = "import multiprocessing as m, shutil\n\
        with m.Pool(2) as pool: print(pool.map(abs, [-1, -2]))\n\
        count = m.Value('i', 0)\n\
        def add(): count.value += 3\n\
        child = m.Process(target=add); child.start(); child.join(); print(count.value)\n\
        open('a', 'w').write('copied'); shutil.copy2('a', 'b'); print(open('b').read())";
    assert_eq!(printed(&python(source)), "[1, 2]\n3\ncopied");
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn nothing_outlives_a_run() {
    let source = "import os, time\nread, write = os.pipe()\n\
        if os.fork() == 0:\n os.setsid()\n if os.fork() == 0:\n  os.write(write, b'%d' % os.getpid()); time.sleep(30)\n os._exit(0)\n\
        print(os.read(read, 20).decode(), os.getcwd()); os.mkdir('locked', 0)";
    let printed = printed(&python(source));
    let (daemon, folder) = printed.split_once(' ').unwrap();
    assert!(!Path::new("/proc").join(daemon).exists() && !Path::new(folder).exists());
}

#[test]
fn a_program_that_cannot_start_is_an_error_and_not_an_outcome() {
    let job = Job::new(&Toolchain::system("/usr/bin/no-such-program".into()), &Limits::default());
    let error = linux::run(&job, Input::Bytes(b"")).unwrap_err();
    assert!(error.to_string().contains("cannot run /usr/bin/no-such-program"), "{error}");
}
