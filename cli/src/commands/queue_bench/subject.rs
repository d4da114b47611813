//! A server under measurement, in a process of its own.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use procfs_core::FromRead;
use procfs_core::process::Stat;
use tempfile::TempDir;

const START_DEADLINE: Duration = Duration::from_secs(120);
/// The unit of the times in /proc.
const TICKS_PER_SECOND: f64 = 100.0;

/// Ended, and its data deleted, when it is dropped.
pub(super) struct Subject {
    child: Child,
    pub(super) grpc: SocketAddr,
    pub(super) http: SocketAddr,
    /// With the namespace.
    redis: Option<(redis::Client, String)>,
    folder: TempDir,
}

impl Subject {
    pub(super) fn rollcage(redis: Option<&str>) -> Result<Self> {
        let namespace = format!("bench-{:016x}", rand::random::<u64>());
        let client = redis
            .map(redis::Client::open)
            .transpose()
            .context("--redis must name one Redis server")?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["rollout-server", "--data", ".", "--budget-mib", "8192"])
            .env_remove("ROLLCAGE_NAMESPACE");
        // The subject is plain and alone, however the cluster here is set up.
        for name in ["TOKEN", "TOKEN_FILE", "TLS_CERT", "TLS_KEY", "WEIGHTS"] {
            command.env_remove(format!("ROLLCAGE_{name}"));
        }
        command.envs(
            redis
                .map(|url| [("ROLLCAGE_REDIS", url), ("ROLLCAGE_NAMESPACE", &namespace)])
                .into_iter()
                .flatten(),
        );
        Self::start(command, client.map(|client| (client, namespace)), |grpc, http| {
            [format!("--grpc={grpc}"), format!("--http={http}")]
        })
    }

    /// With no access log, which would slow it down.
    pub(super) fn atropos(python: &Path) -> Result<Self> {
        let mut command = Command::new(if python.exists() {
            std::path::absolute(python)?
        } else {
            python.into()
        });
        command.args(["-m", "uvicorn", "atroposlib.api:app", "--no-access-log"]);
        Self::start(command, None, |_, http| {
            [format!("--host={}", http.ip()), format!("--port={}", http.port())]
        })
    }

    fn start(
        mut command: Command,
        redis: Option<(redis::Client, String)>,
        addresses: impl Fn(SocketAddr, SocketAddr) -> [String; 2],
    ) -> Result<Self> {
        let free = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
        let (grpc, http, folder) =
            (free[0].local_addr()?, free[1].local_addr()?, tempfile::tempdir()?);
        drop(free);
        let (program, log) =
            (command.get_program().display().to_string(), folder.path().join("log"));
        command.args(addresses(grpc, http)).current_dir(&folder).stdout(Stdio::null());
        let child = command
            .stderr(std::fs::File::create(&log)?)
            .spawn()
            .with_context(|| format!("cannot run {program}"))?;
        let (mut subject, start) = (Self { child, grpc, http, redis, folder }, Instant::now());
        loop {
            let answers = TcpStream::connect(http).is_ok()
                && ureq::get(format!("http://{http}/")).config().proxy(None).build().call().is_ok();
            if subject.child.try_wait()?.is_some() || start.elapsed() > START_DEADLINE {
                let log = std::fs::read_to_string(subject.folder.path().join("log"))?;
                bail!(
                    "{program} did not start a server: {}",
                    log.lines().last().unwrap_or_default()
                );
            } else if answers {
                return Ok(subject);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// In user and system mode so far, Redis's included.
    pub(super) fn cpu_seconds(&self) -> Result<f64> {
        let stat = Stat::from_file(format!("/proc/{}/stat", self.child.id()))
            .context("this benchmark reads CPU times from /proc, so it needs Linux")?;
        let ticks = (stat.utime + stat.stime) as f64;
        let Some((client, _)) = &self.redis else { return Ok(ticks / TICKS_PER_SECOND) };
        let info: redis::InfoDict =
            redis::cmd("INFO").arg("cpu").query(&mut client.get_connection()?)?;
        let parts =
            ["used_cpu_sys", "used_cpu_user", "used_cpu_sys_children", "used_cpu_user_children"];
        Ok(ticks / TICKS_PER_SECOND
            + parts.iter().filter_map(|part| info.get::<f64>(part)).sum::<f64>())
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
        if let Some((client, namespace)) = &self.redis {
            let keys = ["head", "records", "bodies", "journal"]
                .map(|key| format!("rollcage:{{{namespace}}}:{key}"));
            client
                .get_connection()
                .and_then(|mut redis| redis::cmd("DEL").arg(&keys).exec(&mut redis))
                .ok();
        }
    }
}
