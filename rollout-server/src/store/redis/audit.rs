//! Whether a Redis server can keep the queue, and what its settings put at risk.

use std::collections::HashMap;

use redis::{Connection, InfoDict, RedisResult};

use crate::Error;

/// Scripts that declare whether they may run out of memory need Redis 7.
pub(super) fn check_version(redis: &mut Connection) -> Result<(), Error> {
    let info: InfoDict = redis::cmd("INFO").query(redis).map_err(|error| {
        Error::Unworkable(format!(
            "Redis refused this server: {error}; check the password in --redis"
        ))
    })?;
    let version: String = info.get("redis_version").unwrap_or_default();
    if version.split('.').next().and_then(|major| major.parse().ok()).is_some_and(|m: u32| m < 7) {
        return Err(Error::Unworkable(format!(
            "this is Redis {version}; use Redis 7 or later, or Valkey"
        )));
    }
    if info.get::<u8>("cluster_enabled") == Some(1) {
        let problem = "Redis Cluster is not supported; use one server, or Sentinel";
        return Err(Error::Unworkable(problem.into()));
    }
    match info.get::<String>("role").as_deref() {
        Some("slave") => {
            Err(Error::Unworkable("this Redis is a replica; give --redis its master".into()))
        }
        _ => Ok(()),
    }
}

/// How Redis's settings could lose acknowledged groups, each with its mend.
pub(super) fn risks(redis: &mut Connection) -> RedisResult<Vec<String>> {
    const SAFE: [(&str, &str); 3] =
        [("appendonly", "yes"), ("appendfsync", "always"), ("no-appendfsync-on-rewrite", "no")];
    const POLICY: &str = "maxmemory-policy";
    let mut question = redis::cmd("CONFIG");
    question.arg("GET").arg(&SAFE.map(|(name, _)| name)).arg(POLICY);
    let settings: HashMap<String, String> = match question.query(redis) {
        Err(error) if error.is_io_error() => return Err(error),
        // Hosted services often hide CONFIG.
        answer => answer.unwrap_or_default(),
    };
    if settings.len() <= SAFE.len() {
        return Ok(vec![
            "its settings cannot be read; allow this user `CONFIG GET`, and set `appendonly yes`, \
             `appendfsync always` and `maxmemory-policy noeviction`"
                .into(),
        ]);
    }
    let setting = |name: &str| settings.get(name).map_or("", String::as_str);
    let unsafe_ones = SAFE.into_iter().filter(|(name, safe)| setting(name) != *safe);
    // The `volatile-` policies evict only keys that expire, and the queue's do not.
    let evicts = setting(POLICY).starts_with("allkeys").then_some((POLICY, "noeviction"));
    let mend = |(name, safe)| format!("it has `{name} {}`; set `{name} {safe}`", setting(name));
    Ok(unsafe_ones.chain(evicts).map(mend).collect())
}

pub(super) fn refusal(risks: &[String]) -> String {
    format!(
        "Redis could lose acknowledged groups: {}. To take that risk, pass --accept-redis-risk",
        risks.join(", and ")
    )
}

/// Too little memory slows a run, and loses nothing.
pub(super) fn warn_if_small(redis: &mut Connection, budget_bytes: u64) {
    let info = redis::cmd("INFO").arg("memory").query::<InfoDict>(redis);
    let limit: u64 = info.ok().and_then(|info| info.get("maxmemory")).unwrap_or(0);
    if (1..budget_bytes).contains(&limit) {
        tracing::warn!(
            "Redis has `maxmemory` of {} MiB, below --budget-mib {}, so pushes may have to wait for \
             a checkpoint; raise one or lower the other",
            limit >> 20,
            budget_bytes >> 20
        );
    }
}
