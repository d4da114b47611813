//! A model or a data set: its commits and files on the hub, and their places in the cache.

use std::fs;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use ureq::http::Method;
use walkdir::WalkDir;

use crate::client::{COMMIT_HEADER, Client, header};
use crate::download::{Download, store};
use crate::settings::Settings;
use crate::{DownloadProgress, Error, stays_inside};

const MAX_LISTING_BYTES: u64 = 64 << 20;

/// A repository's files at one commit.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

pub struct Repository<'a> {
    client: Client,
    /// `models` or `datasets`.
    kind: &'static str,
    name: &'a str,
    progress: &'a dyn DownloadProgress,
}

/// What is escaped in one segment of a URL's path, and in several.
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');

fn escaped(text: &str, set: &'static AsciiSet) -> String {
    utf8_percent_encode(text, set).to_string()
}

fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_hexdigit())
}

fn is_whole_commit(revision: &str) -> bool {
    revision.len() == 40 && is_commit(revision)
}

/// The route of a repository's page.
fn page(kind: &str, name: &str) -> String {
    if kind == "models" { name.into() } else { format!("{kind}/{name}") }
}

/// The files in `folder` and below, by their names within it.
fn files_in(folder: &Path) -> Vec<String> {
    let entries = WalkDir::new(folder).follow_links(true).into_iter().flatten();
    let files = entries.filter(|entry| entry.file_type().is_file());
    files
        .filter_map(|file| Some(file.path().strip_prefix(folder).ok()?.display().to_string()))
        .collect()
}

impl<'a> Repository<'a> {
    pub fn model(name: &'a str, progress: &'a dyn DownloadProgress) -> Result<Self, Error> {
        Self::new("models", name, Settings::from_environment(), progress)
    }

    pub fn dataset(name: &'a str, progress: &'a dyn DownloadProgress) -> Result<Self, Error> {
        Self::new("datasets", name, Settings::from_environment(), progress)
    }

    pub(crate) fn new(
        kind: &'static str,
        name: &'a str,
        settings: Settings,
        progress: &'a dyn DownloadProgress,
    ) -> Result<Self, Error> {
        if !stays_inside(name) || escaped(name, PATH) != name || name.matches('/').count() > 1 {
            return Err(Error::NotFound);
        }
        Ok(Self { client: Client::new(settings, page(kind, name)), kind, name, progress })
    }

    fn folder_name(&self) -> String {
        format!("{}--{}", self.kind, self.name.replace('/', "--"))
    }

    fn cache(&self) -> PathBuf {
        self.client.settings.cache.join(self.folder_name())
    }

    /// Where the files of `commit` are kept.
    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.cache().join("snapshots").join(commit)
    }

    /// The file that holds the commit of a branch or a tag.
    fn reference(&self, revision: &str) -> Result<PathBuf, Error> {
        if revision.is_empty() || !stays_inside(revision) {
            return Err(Error::NoRevision);
        }
        Ok(self.cache().join("refs").join(revision))
    }

    /// The commit that `revision` had when it was last downloaded.
    pub fn cached_commit(&self, revision: &str) -> Option<String> {
        if is_whole_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.reference(revision).ok()?).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub fn set_cached_commit(&self, revision: &str, commit: &str) -> Result<(), Error> {
        if self.cached_commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        store(&self.reference(revision)?, commit)
    }

    /// The commit of `revision`, which the hub names in its answer for any `file`. Offline, it is
    /// the cached one.
    pub fn latest_commit(&self, revision: &str, file: &str) -> Result<String, Error> {
        self.reference(revision)?;
        if let Some(commit) = self.offline_commit(revision) {
            return Ok(commit);
        }
        // Some mirrors name it only for a HEAD.
        let response = self.client.ask(Method::HEAD, &self.file_route(revision, file), 0, file)?;
        let response = response.ok_or(Error::NotFound)?;
        let commit = header(&response, COMMIT_HEADER).filter(|commit| is_commit(commit));
        let problem =
            "the answer names no commit, so HF_ENDPOINT or a proxy is not passing on the hub's";
        commit.map(str::to_owned).ok_or_else(|| Error::download(file, problem))
    }

    fn offline_commit(&self, revision: &str) -> Option<String> {
        self.client.settings.offline.and_then(|_| self.cached_commit(revision))
    }

    /// The hub is asked once for each `revision`, so a resumed run gets the same files.
    pub fn listing(&self, revision: &str) -> Result<Listing, Error> {
        let path = self.cache().join(format!("listings/{}.json", escaped(revision, SEGMENT)));
        if let Some(known) = fs::read(&path).ok().and_then(|b| serde_json::from_slice(&b).ok()) {
            return Ok(known);
        }
        // Another program may have filled the cache.
        if let Some(commit) = self.offline_commit(revision) {
            let files = files_in(&self.snapshot(&commit));
            if !files.is_empty() {
                let (name, count) = (self.name, files.len());
                tracing::warn!("offline, {name} is taken to have only its {count} cached files");
                return Ok(Listing { commit, files });
            }
        }
        let listing = self.latest_listing(revision)?;
        store(&path, &serde_json::json!(listing).to_string())?;
        Ok(listing)
    }

    /// Asks the hub, whatever the cache knows.
    pub fn latest_listing(&self, revision: &str) -> Result<Listing, Error> {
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

        self.reference(revision)?;
        let route =
            format!("api/{}/{}/revision/{}", self.kind, self.name, escaped(revision, SEGMENT));
        let mut response = self.client.ask(Method::GET, &route, 0, WHAT)?.ok_or(Error::NotFound)?;
        let body = response.body_mut().with_config().limit(MAX_LISTING_BYTES).read_to_vec();
        let answer = serde_json::from_slice::<Answer>(&body.map_err(|e| Error::download(WHAT, e))?)
            .ok()
            .filter(|answer| is_commit(&answer.sha))
            .ok_or_else(|| Error::download(WHAT, "the answer is not such a list"))?;
        let files = answer.siblings.into_iter().map(|sibling| sibling.rfilename);
        Ok(Listing { commit: answer.sha, files: files.filter(|f| stays_inside(f)).collect() })
    }

    /// Puts `file` in the snapshot of `commit`, and says whether the repository has it.
    pub fn fetch(&self, commit: &str, file: &str) -> Result<bool, Error> {
        let target = self.snapshot(commit).join(file);
        if target.exists() {
            return Ok(true);
        }
        let route = self.file_route(commit, file);
        let key = &blake3::hash(route.as_bytes()).to_hex()[..32];
        let locks = self.client.settings.cache.join(".locks").join(self.folder_name());
        let download = Download {
            client: &self.client,
            progress: self.progress,
            file,
            route,
            target,
            partial: self.cache().join(format!("blobs/{key}.incomplete")),
            lock: locks.join(format!("{key}.lock")),
        };
        download.run()
    }

    /// The same, for a file that may well be absent, which is then remembered.
    pub fn fetch_optional(&self, commit: &str, file: &str) -> Result<bool, Error> {
        if let Some(exists) = self.has(commit, file) {
            return Ok(exists);
        }
        let exists = self.fetch(commit, file)?;
        if !exists {
            // With a read-only cache, the hub is just asked again.
            store(&self.absence(commit, file), "").ok();
        }
        Ok(exists)
    }

    /// Whether `commit` has `file`, if the cache knows.
    pub fn has(&self, commit: &str, file: &str) -> Option<bool> {
        let is_here = self.snapshot(commit).join(file).exists();
        (is_here || self.absence(commit, file).exists()).then_some(is_here)
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.cache().join(".no_exist").join(commit).join(file)
    }

    fn file_route(&self, revision: &str, file: &str) -> String {
        let page = page(self.kind, self.name);
        format!("{page}/resolve/{}/{}", escaped(revision, SEGMENT), escaped(file, PATH))
    }
}
