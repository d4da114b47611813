//! Who makes a call, for the log.

use std::fmt;
use std::net::IpAddr;
use std::sync::LazyLock;

use axum::http::HeaderMap;

pub(crate) const HEADER: &str = "rollcage-caller";

/// As in `ada@node7`.
pub(crate) static OWN_NAME: LazyLock<String> = LazyLock::new(|| {
    let user =
        ["USER", "LOGNAME", "USERNAME"].into_iter().find_map(|name| std::env::var(name).ok());
    user.map_or_else(machine_name, |user| format!("{user}@{}", machine_name()))
});

/// In Kubernetes it is the pod's name.
pub fn machine_name() -> String {
    let name = std::fs::read_to_string("/proc/sys/kernel/hostname");
    name.map_or("localhost".into(), |name| name.trim().into())
}

/// Every request that has passed the door has one among its extensions.
#[derive(Clone, Debug, Default)]
pub struct Caller {
    /// What it calls itself, which nothing checks.
    name: Option<String>,
    address: Option<IpAddr>,
}

impl Caller {
    pub(crate) fn new(headers: &HeaderMap, address: Option<IpAddr>) -> Self {
        let name = headers.get(HEADER).and_then(|name| name.to_str().ok());
        Self { name: name.map(|name| format!("{name:.100}")), address }
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name.as_deref().unwrap_or("a caller"))?;
        self.address.map_or(Ok(()), |address| write!(out, " at {address}"))
    }
}
