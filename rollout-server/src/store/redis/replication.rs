//! Under Sentinel any replica may become the master, so nothing is answered until all of them have it.
//!
//! A promoted replica leaves the old master, which goes on taking writes for a while. So whenever
//! the replicas change, the Sentinels are asked whether that is why.

use std::time::{Duration, Instant};

use redis::{Connection, InfoDict, RedisResult};

use super::address::{Address, failure};

const PATIENCE: Duration = Duration::from_secs(10);
/// Between looks at who is connected.
const WAIT_MILLISECONDS: u32 = 100;
/// `WAIT` covers only what came before the connection's last write. This one works in a full Redis.
const BEACON: &str = "#!lua flags=allow-oom\nreturn redis.call('HINCRBY', KEYS[1], 'beacon', 1)";

/// What is known on one connection.
pub(super) struct Replication {
    least_replicas: usize,
    /// The addresses of those that were connected when no failover was under way.
    replicas: Option<Vec<String>>,
    /// The last transaction that they are known to have.
    confirmed: Option<u64>,
}

fn connected(info: &InfoDict) -> Vec<String> {
    let lines = (0..).map_while(|index| info.get::<String>(&format!("slave{index}")));
    let mut replicas =
        Vec::from_iter(lines.filter_map(|line| Some(line.split_once(",state")?.0.to_owned())));
    replicas.sort();
    replicas
}

impl Replication {
    pub(super) fn new(least_replicas: usize) -> Self {
        Self { least_replicas, replicas: None, confirmed: None }
    }

    /// Waits until every replica has all up to transaction `number`, which `is_own` write or is not.
    pub(super) fn confirm(
        &mut self,
        redis: &mut Connection,
        address: &mut Address,
        head_key: &str,
        number: u64,
        is_own: bool,
    ) -> RedisResult<()> {
        if !is_own {
            if self.confirmed == Some(number) {
                return Ok(());
            }
            redis::cmd("EVAL").arg(BEACON).arg(1).arg(head_key).exec(redis)?;
        }
        let start = Instant::now();
        loop {
            let expected = self.replicas.as_ref().map_or(0, Vec::len);
            let mut questions = redis::pipe();
            questions.cmd("WAIT").arg(expected).arg(WAIT_MILLISECONDS);
            questions.cmd("INFO").arg("replication").arg("server");
            let (up_to_date, info): (usize, InfoDict) = questions.query(redis)?;
            let replicas = connected(&info);
            if replicas.len() < self.least_replicas {
                return Err(failure(
                    "its master has no replica, so a failover could lose groups; start one",
                ));
            } else if self.replicas.as_ref() != Some(&replicas) {
                address.check_no_failover(&info.get::<String>("run_id").unwrap_or_default())?;
                self.replicas = Some(replicas);
            } else if up_to_date >= expected {
                self.confirmed = Some(number);
                return Ok(());
            }
            if start.elapsed() > PATIENCE {
                return Err(failure(format!(
                    "only {up_to_date} of its master's {expected} replicas keep up, so a failover could lose groups; \
                     mend or stop the others"
                )));
            }
        }
    }
}
