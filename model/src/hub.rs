//! Downloads models into the cache that Python's `huggingface_hub` uses, so each is fetched once.
//!
//! The `hf-hub` crate is not used: 0.5 ignores the system's certificate store, which breaks behind
//! corporate proxies, and 1.0 brings the whole Xet client into the build.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::files::{self, CONFIG, WEIGHTS, WEIGHTS_INDEX};
use crate::{Architecture, Error};

const OPTIONAL_FILES: [&str; 4] =
    ["tokenizer_config.json", "chat_template.jinja", "generation_config.json", WEIGHTS_INDEX];
const TOKENIZER: &str = "tokenizer.json";
/// Of a transfer that gets no further.
const RETRIES: u64 = 3;

/// Told of each download as it goes.
pub trait DownloadProgress: Sync {
    /// `received` starts from 0 for each file.
    fn update(&self, file: &str, received: u64, total: Option<u64>);
}

impl DownloadProgress for () {
    fn update(&self, _: &str, _: u64, _: Option<u64>) {}
}

/// The cached folder of `name`. A complete one is used without asking the hub, so a resumed run
/// gets the same weights and needs no network.
pub(crate) fn snapshot(name: &str, progress: &dyn DownloadProgress) -> Result<PathBuf, Error> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    if !files::stays_inside(name) || !name.chars().all(plain) || name.matches('/').count() > 1 {
        return Err(Error::NotFound(name.to_owned()));
    }
    let cache = variable("HF_HUB_CACHE").map_or_else(|| home().join("hub"), PathBuf::from);
    let repository = cache.join(format!("models--{}", name.replace('/', "--")));
    if let Ok(commit) = fs::read_to_string(repository.join("refs/main")) {
        let folder = repository.join("snapshots").join(commit.trim());
        if is_complete(&folder) {
            return Ok(folder);
        }
    }
    Client::new(name, progress).download(&repository)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> PathBuf {
    variable("HF_HOME").map(PathBuf::from).unwrap_or_else(|| {
        let cache = variable("XDG_CACHE_HOME").map(PathBuf::from);
        cache
            .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"))
            .join("huggingface")
    })
}

/// Weights are fetched last, so their presence implies that of the optional files.
fn is_complete(folder: &Path) -> bool {
    let has = |file: &str| folder.join(file).exists();
    has(CONFIG)
        && has(TOKENIZER)
        && files::shards(folder).is_ok_and(|all| all.iter().all(|f| has(f)))
}

struct Client<'a> {
    agent: Agent,
    name: &'a str,
    token: Option<String>,
    progress: &'a dyn DownloadProgress,
}

impl<'a> Client<'a> {
    fn new(name: &'a str, progress: &'a dyn DownloadProgress) -> Self {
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
        Self { agent: config.build().into(), name, token, progress }
    }

    fn download(&self, repository: &Path) -> Result<PathBuf, Error> {
        let commit = self.latest_commit()?;
        let folder = repository.join("snapshots").join(&commit);
        let require = |file: &str| match self.fetch(&commit, file, &folder)? {
            true => Ok(()),
            false if file == WEIGHTS => {
                Err(self.failure(file, "the model has no safetensors weights"))
            }
            false => Err(self.failure(file, "the model has no such file")),
        };
        require(CONFIG)?;
        // Refuse an unsupported model before fetching gigabytes of it.
        Architecture::read(&folder.join(CONFIG))?;
        require(TOKENIZER)?;
        for file in OPTIONAL_FILES {
            self.fetch(&commit, file, &folder)?;
        }
        files::shards(&folder)?.iter().try_for_each(|file| require(file))?;
        let refs = repository.join("refs");
        fs::create_dir_all(&refs)
            .and_then(|()| fs::write(refs.join("main"), commit))
            .map_err(|error| Error::file(&refs, error))?;
        Ok(folder)
    }

    fn latest_commit(&self) -> Result<String, Error> {
        let response =
            self.get("main", CONFIG, 0, false).map_err(|cause| self.failure(CONFIG, cause))?;
        if matches!(response.status().as_u16(), 401 | 403 | 404) {
            return Err(Error::NotFound(self.name.to_owned()));
        }
        let commit = response.headers().get("x-repo-commit").and_then(|value| value.to_str().ok());
        commit
            .filter(|commit| commit.chars().all(|c| c.is_ascii_hexdigit()))
            .map(str::to_owned)
            .ok_or_else(|| self.failure(CONFIG, format!("the hub answered {}", response.status())))
    }

    fn get(
        &self,
        revision: &str,
        file: &str,
        from: u64,
        follow: bool,
    ) -> Result<Response<Body>, ureq::Error> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let url =
            format!("{}/{}/resolve/{revision}/{file}", endpoint.trim_end_matches('/'), self.name);
        let mut request = self.agent.get(url);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("Range", format!("bytes={from}-"));
        }
        // The commit is named by the hub's own answer, not by the file server it redirects to.
        let config = request.config().max_redirects(if follow { 10 } else { 0 });
        config.redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost).build().call()
    }

    /// Whether the model has the file. It appears in `folder` only when it is whole.
    fn fetch(&self, commit: &str, file: &str, folder: &Path) -> Result<bool, Error> {
        let path = folder.join(file);
        if path.exists() {
            return Ok(true);
        }
        let parent = path.parent().unwrap_or(folder);
        let mut partial = fs::create_dir_all(parent)
            .and_then(|()| tempfile::NamedTempFile::new_in(parent))
            .map_err(|error| Error::file(parent, error))?;
        let (mut received, mut fruitless) = (0, 0);
        loop {
            let before = received;
            match self.receive(commit, file, &mut partial, &mut received) {
                Ok(false) => return Ok(false),
                Ok(true) => break,
                Err(_) if received > before => fruitless = 0,
                Err(cause) if fruitless == RETRIES => return Err(self.failure(file, cause)),
                Err(_) => fruitless += 1,
            }
            std::thread::sleep(Duration::from_secs(fruitless));
        }
        partial.persist(&path).map_err(|error| Error::file(&path, error))?;
        Ok(true)
    }

    /// Continues from byte `received`.
    fn receive(
        &self,
        commit: &str,
        file: &str,
        out: &mut impl Write,
        received: &mut u64,
    ) -> Result<bool, Box<dyn std::error::Error>> {
        let response = self.get(commit, file, *received, true)?;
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

    fn failure(&self, file: &str, cause: impl ToString) -> Error {
        Error::Download { model: self.name.into(), file: file.into(), cause: cause.to_string() }
    }
}
