//! Downloads models and data sets into the cache that Python's `huggingface_hub` uses, so each is
//! fetched once.
//!
//! The `hf-hub` crate is not used: 0.5 ignores the system's certificate store, which breaks behind
//! corporate proxies, and 1.0 brings the whole Xet client into the build.

use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

/// Of a transfer that gets no further.
const RETRIES: u64 = 3;
const MAX_LISTING_BYTES: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The hub answers alike for a repository that is absent, private or gated.
    #[error("the hub has no such public repository; check the name, or set HF_TOKEN")]
    NotFound,
    #[error("cannot download {file}: {cause}; check the network")]
    Download { file: String, cause: String },
    #[error("{}: {cause}", path.display())]
    Cache { path: PathBuf, cause: io::Error },
}

/// Told of each download as it goes.
pub trait DownloadProgress: Sync {
    /// `received` starts from 0 for each file.
    fn update(&self, file: &str, received: u64, total: Option<u64>);
}

impl DownloadProgress for () {
    fn update(&self, _: &str, _: u64, _: Option<u64>) {}
}

/// A repository's files at one commit.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

pub struct Repository<'a> {
    agent: Agent,
    /// `models` or `datasets`.
    kind: &'static str,
    name: &'a str,
    token: Option<String>,
    progress: &'a dyn DownloadProgress,
}

/// Whether joining `relative` to a folder gives a path in that folder.
pub fn stays_inside(relative: &str) -> bool {
    Path::new(relative).components().all(|part| matches!(part, Component::Normal(_)))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

type Request = ureq::RequestBuilder<ureq::typestate::WithoutBody>;

fn url(route: &str) -> String {
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    format!("{}/{route}", endpoint.trim_end_matches('/'))
}

fn home() -> PathBuf {
    variable("HF_HOME").map(PathBuf::from).unwrap_or_else(|| {
        let cache = variable("XDG_CACHE_HOME").map(PathBuf::from);
        cache
            .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"))
            .join("huggingface")
    })
}

/// `text` for a URL, with the characters in `kept` left as they are.
fn escaped(text: &str, kept: &[u8]) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || kept.contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(escape).collect()
}

fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_hexdigit())
}

fn failure(file: &str, cause: impl ToString) -> Error {
    Error::Download { file: file.into(), cause: cause.to_string() }
}

/// `path` appears only when `fill` has written all of it and answered true.
fn write_whole(
    path: &Path,
    fill: impl FnOnce(&mut NamedTempFile) -> Result<bool, Error>,
) -> Result<bool, Error> {
    let (folder, cache_error) =
        (path.parent().unwrap_or(path), |cause| Error::Cache { path: path.into(), cause });
    let mut partial = fs::create_dir_all(folder)
        .and_then(|()| NamedTempFile::new_in(folder))
        .map_err(cache_error)?;
    let keep = fill(&mut partial)?;
    if keep {
        partial.persist(path).map_err(|error| cache_error(error.error))?;
    }
    Ok(keep)
}

fn store(path: &Path, text: &str) -> Result<(), Error> {
    let cache_error = |cause| Error::Cache { path: path.into(), cause };
    write_whole(path, |file| file.write_all(text.as_bytes()).map(|()| true).map_err(cache_error))
        .map(drop)
}

impl<'a> Repository<'a> {
    pub fn model(name: &'a str, progress: &'a dyn DownloadProgress) -> Result<Self, Error> {
        Self::new("models", name, progress)
    }

    pub fn dataset(name: &'a str, progress: &'a dyn DownloadProgress) -> Result<Self, Error> {
        Self::new("datasets", name, progress)
    }

    fn new(
        kind: &'static str,
        name: &'a str,
        progress: &'a dyn DownloadProgress,
    ) -> Result<Self, Error> {
        if !stays_inside(name) || escaped(name, b"-_./") != name || name.matches('/').count() > 1 {
            return Err(Error::NotFound);
        }
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_recv_response(Some(Duration::from_secs(300)))
            // Ends a stalled transfer. One that is merely long goes on from where it was.
            .timeout_recv_body(Some(Duration::from_secs(600)));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home().join("token")).ok());
        let token = token.map(|token| token.trim().to_owned());
        Ok(Self { agent: config.build().into(), kind, name, token, progress })
    }

    fn cache(&self) -> PathBuf {
        let all = variable("HF_HUB_CACHE").map_or_else(|| home().join("hub"), PathBuf::from);
        all.join(format!("{}--{}", self.kind, self.name.replace('/', "--")))
    }

    /// Where the files of `commit` are kept.
    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.cache().join("snapshots").join(commit)
    }

    /// The commit that the main branch had when it was last downloaded.
    pub fn cached_commit(&self) -> Option<String> {
        Some(fs::read_to_string(self.cache().join("refs/main")).ok()?.trim().to_owned())
    }

    pub fn set_cached_commit(&self, commit: &str) -> Result<(), Error> {
        store(&self.cache().join("refs/main"), commit)
    }

    /// The main branch's commit, which the hub names in its answer for any `file`.
    pub fn latest_commit(&self, file: &str) -> Result<String, Error> {
        // Some mirrors name it only for a HEAD, and the file server that a redirect leads to never does.
        let response =
            self.ask(self.prepared(self.agent.head(url(&self.file_route("main", file))), 0), file)?;
        let commit = response.headers().get("x-repo-commit").and_then(|value| value.to_str().ok());
        commit
            .filter(|commit| is_commit(commit))
            .map(str::to_owned)
            .ok_or_else(|| failure(file, format!("the hub answered {}", response.status())))
    }

    /// The hub is asked once for each `revision`, so a resumed run gets the same files.
    pub fn listing(&self, revision: &str) -> Result<Listing, Error> {
        #[derive(Deserialize)]
        struct Answer {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        const WHAT: &str = "the list of files";

        let revision = escaped(revision, b"-_.");
        let path = self.cache().join(format!("listings/{revision}.json"));
        if let Some(known) = fs::read(&path).ok().and_then(|b| serde_json::from_slice(&b).ok()) {
            return Ok(known);
        }
        let route = format!("api/{}/{}/revision/{revision}", self.kind, self.name);
        let mut response = self.ask(self.get(&route), WHAT)?;
        let body = response.body_mut().with_config().limit(MAX_LISTING_BYTES).read_to_vec();
        let answer = serde_json::from_slice::<Answer>(&body.map_err(|e| failure(WHAT, e))?)
            .ok()
            .filter(|answer| is_commit(&answer.sha))
            .ok_or_else(|| failure(WHAT, format!("the hub answered {}", response.status())))?;
        let files = answer.siblings.into_iter().map(|sibling| sibling.rfilename);
        let listing =
            Listing { commit: answer.sha, files: files.filter(|f| stays_inside(f)).collect() };
        store(&path, &serde_json::json!(listing).to_string())?;
        Ok(listing)
    }

    /// Puts `file` in the snapshot of `commit`, and says whether the repository has it.
    pub fn fetch(&self, commit: &str, file: &str) -> Result<bool, Error> {
        let path = self.snapshot(commit).join(file);
        if path.exists() {
            return Ok(true);
        }
        write_whole(&path, |partial| {
            let (mut received, mut fruitless) = (0, 0);
            loop {
                let before = received;
                match self.receive(commit, file, partial, &mut received) {
                    Ok(exists) => return Ok(exists),
                    Err(_) if received > before => fruitless = 0,
                    Err(cause) if fruitless == RETRIES => return Err(failure(file, cause)),
                    Err(_) => fruitless += 1,
                }
                std::thread::sleep(Duration::from_secs(fruitless));
            }
        })
    }

    fn file_route(&self, revision: &str, file: &str) -> String {
        let kind = if self.kind == "models" { "" } else { "datasets/" };
        format!("{kind}{}/resolve/{revision}/{}", self.name, escaped(file, b"-_./"))
    }

    fn ask(&self, request: Request, what: &str) -> Result<Response<Body>, Error> {
        let response = request.call().map_err(|cause| failure(what, cause))?;
        match response.status().as_u16() {
            401 | 403 | 404 => Err(Error::NotFound),
            _ => Ok(response),
        }
    }

    fn get(&self, route: &str) -> Request {
        self.prepared(self.agent.get(url(route)), 10)
    }

    fn prepared(&self, mut request: Request, max_redirects: u32) -> Request {
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let config = request.config().max_redirects(max_redirects);
        config.redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost).build()
    }

    /// Continues from byte `received`.
    fn receive(
        &self,
        commit: &str,
        file: &str,
        out: &mut impl Write,
        received: &mut u64,
    ) -> Result<bool, Box<dyn std::error::Error>> {
        let mut request = self.get(&self.file_route(commit, file));
        if *received > 0 {
            request = request.header("Range", format!("bytes={received}-"));
        }
        let response = request.call()?;
        match (response.status().as_u16(), *received) {
            (404, _) => return Ok(false),
            (200, 0) | (206, _) => {}
            _ => return Err(format!("the hub answered {}", response.status()).into()),
        }
        let total = response.body().content_length().map(|rest| *received + rest);
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 18]);
        loop {
            self.progress.update(file, *received, total);
            match body.read(&mut buffer)? {
                0 => return Ok(true),
                count => {
                    out.write_all(&buffer[..count])?;
                    *received += count as u64;
                }
            }
        }
    }
}
