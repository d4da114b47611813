//! Whether a Redis server can keep the queue, and what its settings put at risk.

use redis::{Connection, InfoDict};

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

pub(super) fn risks(redis: &mut Connection, budget_bytes: u64) -> Vec<String> {
    let mut risks = Vec::new();
    let Ok(info) = redis::cmd("INFO").query::<InfoDict>(redis) else { return risks };
    // Hosted services often hide CONFIG, and INFO does not show this setting.
    let fsync = redis::cmd("CONFIG").arg("GET").arg("appendfsync").query::<(String, String)>(redis);
    match (info.get::<u8>("aof_enabled"), fsync.map(|(_, value)| value).as_deref()) {
        (Some(1), Ok("always")) => {}
        (Some(1), Ok(policy)) => risks.push(format!(
            "Redis has `appendfsync {policy}`, so a crash of its machine loses the last acknowledged \
             groups; set `appendfsync always`"
        )),
        (Some(1), Err(_)) => risks.push(
            "Redis hides `appendfsync`; unless it is `always`, a crash of its machine loses the last \
             acknowledged groups"
                .into(),
        ),
        _ => risks.push(
            "Redis has `appendonly no`, so its restart loses all that came after its last snapshot, \
             and the run may not resume; set `appendonly yes` and `appendfsync always`"
                .into(),
        ),
    }
    let limit: u64 = info.get("maxmemory").unwrap_or(0);
    let policy: String = info.get("maxmemory_policy").unwrap_or_default();
    if limit > 0 && policy.starts_with("allkeys") {
        risks.push(format!(
            "Redis has `maxmemory-policy {policy}`, so it may delete the whole queue when it is full; \
             set `maxmemory-policy noeviction`"
        ));
    }
    if (1..budget_bytes).contains(&limit) {
        risks.push(format!(
            "Redis has `maxmemory` of {} MiB, below --budget-mib {}, so pushes may have to wait for \
             a checkpoint; raise one or lower the other",
            limit >> 20,
            budget_bytes >> 20
        ));
    }
    risks
}
