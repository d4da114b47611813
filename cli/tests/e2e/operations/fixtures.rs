//! Certificates, MinIO, and readers of what the roles say.

use std::fs;
use std::process::Command;

use crate::harness::*;
use crate::services::{Http, free_port};

pub(super) const TOKEN: &str = "t0ken-for-the-cluster";
pub(super) const S3_SECRET: &str = "s3cret-for-the-bucket";
pub(super) const ANY_PORTS: &str = "--grpc 127.0.0.1:0 --http 127.0.0.1:0";
/// For the files that [`certify`] makes.
pub(super) const SECURED: [(&str, &str); 4] = [
    ("ROLLCAGE_TOKEN", TOKEN),
    ("ROLLCAGE_TLS_CERT", "public.crt"),
    ("ROLLCAGE_TLS_KEY", "private.key"),
    ("ROLLCAGE_TLS_CA", "ca.pem"),
];

pub(super) fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

/// A number that a longer run of a test changes.
pub(super) fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().unwrap())
}

/// An authority, and a certificate from it for `names`, in the files that MinIO looks for.
pub(super) fn certify(workspace: &Workspace, names: &str) {
    let leaf = format!(
        "-subj /CN=role -keyout private.key -out public.crt -CA ca.pem -CAkey ca.key \
         -addext subjectAltName={names} -addext basicConstraints=CA:FALSE"
    );
    for more in
        ["-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign", &leaf]
    {
        let line =
            format!("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 {more}");
        workspace.launch(Command::new("openssl").args(words(&line))).succeeds();
    }
}

/// The URL after `marker`, in a log of either format.
pub(super) fn url_after(process: &mut Process, marker: &str) -> String {
    process.says(marker).split([',', '"', ' ']).next().unwrap().into()
}

/// The sum of the series that start with `name`.
pub(super) fn metric(port: &Http, name: &str) -> f64 {
    let (_, text) = port.send("GET", "/metrics", &[], b"");
    let series = Vec::from_iter(text.lines().filter(|line| line.starts_with(name)));
    assert!(!series.is_empty(), "there is no {name} in\n{text}");
    series.iter().map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

/// It has one bucket, `runs`.
pub(super) struct Minio {
    endpoint: String,
    _process: Process,
}

impl Minio {
    pub(super) fn start(workspace: &Workspace) -> Self {
        Self::start_at(
            workspace,
            Command::new("minio"),
            &format!("http://127.0.0.1:{}", free_port()),
        )
    }

    pub(super) fn start_at(workspace: &Workspace, mut minio: Command, endpoint: &str) -> Self {
        fs::create_dir_all(workspace.path("minio/runs")).unwrap();
        let (scheme, address) = endpoint.split_once("://").unwrap();
        let certificates = if scheme == "https" { "." } else { "no-certificates" };
        minio.args(["server", "minio", "--address", address, "--certs-dir", certificates]).envs([
            ("MINIO_ROOT_USER", "rollcage"),
            ("MINIO_ROOT_PASSWORD", S3_SECRET),
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
        ]);
        let mut process = workspace.launch(&mut minio);
        process.says("API: ");
        Self { endpoint: endpoint.into(), _process: process }
    }

    pub(super) fn variables(&self) -> [(&str, &str); 4] {
        [
            ("AWS_ENDPOINT_URL", &self.endpoint),
            ("AWS_ENDPOINT_URL_S3", &self.endpoint),
            ("AWS_ACCESS_KEY_ID", "rollcage"),
            ("AWS_SECRET_ACCESS_KEY", S3_SECRET),
        ]
    }
}

/// The names under `prefix` in MinIO's bucket, in order.
/// Without the parts of checkpoints and weights, each of which must have its manifest.
pub(super) fn objects(workspace: &Workspace, prefix: &str) -> Vec<String> {
    let entries = fs::read_dir(workspace.path("minio/runs").join(prefix)).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    let (parts, manifests): (Vec<_>, Vec<_>) =
        names.into_iter().partition(|name| name.contains(".part-"));
    for part in parts {
        let manifest = format!("{}.safetensors", part.split_once(".part-").unwrap().0);
        assert!(manifests.contains(&manifest), "{part} is left over");
    }
    manifests
}
