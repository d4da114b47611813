//! A store in Redis, which any number of servers can share.
//!
//! Each server mirrors the small records. A transaction runs on the mirror, and one script applies
//! it only if the mirror was current; if not, the script's answer brings the mirror up to date and
//! the transaction runs again. Bodies stay in Redis alone.

mod address;
mod audit;
mod mirror;
mod replication;

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use redis::{Commands, Connection, RedisError, Script};

use self::address::Address;
use self::mirror::{Attempt, Mirror, Writes};
use self::replication::Replication;
use super::{Millis, Operation, Store};
use crate::Error;

/// Conflicts after which a transaction asks the other servers to stand back.
const PATIENT_TRIES: u32 = 3;
const CONFLICT_DEADLINE: Duration = Duration::from_secs(30);
/// After a failure, calls that were already waiting fail at once instead of each timing out.
const REST_AFTER_FAILURE: Duration = Duration::from_millis(100);
/// Settings can change under a live connection.
const AUDIT_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct RedisStore {
    /// Head, records, bodies, journal and turn.
    keys: [String; 5],
    /// Refused when Redis is out of memory, so it is for transactions that add a body.
    growing: Script,
    /// For the rest, which have to go on so that a commit can free memory.
    other: Script,
    id: u64,
    accepts_risk: bool,
    link: Mutex<Link>,
}

struct Link {
    address: Address,
    connection: Option<(Connection, Option<Replication>)>,
    failure: Option<(Instant, String)>,
    audited: Instant,
    mirror: Mirror,
    /// Redis's clock, and when it was read.
    clock: Option<(Millis, Instant)>,
}

type Answer = (String, Millis, u64, String, Vec<(String, Vec<u8>)>);

fn unreachable(address: &Address, error: &RedisError) -> Error {
    Error::Unworkable(format!("cannot reach Redis at {address}: {error}; check --redis"))
}

impl RedisStore {
    /// For looking at a run, whatever Redis's settings are.
    pub(crate) fn unchecked(url: &str, namespace: &str) -> Result<Self, Error> {
        let keys = ["head", "records", "bodies", "journal", "turn"]
            .map(|key| format!("rollcage:{{{namespace}}}:{key}"));
        let script = |flags| Script::new(&format!("#!lua{flags}\n{}", include_str!("commit.lua")));
        Ok(Self {
            keys,
            growing: script(""),
            other: script(" flags=allow-oom"),
            id: rand::random(),
            accepts_risk: true,
            link: Mutex::new(Link {
                address: Address::parse(url)?,
                connection: None,
                failure: None,
                audited: Instant::now(),
                mirror: Mirror::default(),
                clock: None,
            }),
        })
    }

    /// The names of the runs that the Redis at `url` holds.
    pub(crate) fn namespaces(url: &str) -> Result<BTreeSet<String>, Error> {
        let mut address = Address::parse(url)?;
        let scan = |mut redis: Connection| {
            redis.scan_match("rollcage:{*}:head")?.collect::<Result<Vec<String>, _>>()
        };
        let keys =
            address.connect().and_then(scan).map_err(|error| unreachable(&address, &error))?;
        let name =
            |key: &String| Some(key.strip_prefix("rollcage:{")?.strip_suffix("}:head")?.to_owned());
        Ok(keys.iter().filter_map(name).collect())
    }

    /// Deletes all of the run at once.
    pub(crate) fn erase(self) -> Result<(), Error> {
        let mut address = self.link.into_inner().unwrap_or_else(PoisonError::into_inner).address;
        let erased = address.connect().and_then(|mut redis| redis.del(&self.keys));
        erased.map_err(|error| unreachable(&address, &error))
    }

    /// With `accepts_risk`, it takes a Redis that could lose what it has acknowledged.
    pub(crate) fn open(
        url: &str,
        namespace: &str,
        budget_bytes: u64,
        accepts_risk: bool,
    ) -> Result<Self, Error> {
        let store = Self { accepts_risk, ..Self::unchecked(url, namespace)? };
        let mut address = Address::parse(url)?;
        let mut redis = address.connect().map_err(|error| unreachable(&address, &error))?;
        audit::check_server(&mut redis)?;
        audit::check_permissions(&mut redis, &store.keys[0], address.has_sentinels())?;
        audit::warn_if_small(&mut redis, budget_bytes);
        match &audit::risks(&mut redis).map_err(|error| unreachable(&address, &error))?[..] {
            [] => {}
            risks if accepts_risk => {
                tracing::warn!("Redis could lose acknowledged groups: {}", risks.join(", and "))
            }
            risks => return Err(Error::Unworkable(audit::refusal(risks))),
        }
        Ok(store)
    }

    fn audit(&self, redis: &mut Connection) -> Result<(), RedisError> {
        let risks = if self.accepts_risk { Vec::new() } else { audit::risks(redis)? };
        if risks.is_empty() { Ok(()) } else { Err(address::failure(audit::refusal(&risks))) }
    }

    /// After a restart or a failover it may be another server, so each connection is checked.
    fn connect(
        &self,
        address: &mut Address,
    ) -> Result<(Connection, Option<Replication>), RedisError> {
        let mut redis = address.connect()?;
        self.audit(&mut redis)?;
        let least_replicas = usize::from(!self.accepts_risk);
        let mut replication = address.has_sentinels().then(|| Replication::new(least_replicas));
        // So that no transaction is applied whose answer could not be given.
        if let Some(replication) = &mut replication {
            replication.confirm(&mut redis, address, &self.keys[0], 0, false)?;
        }
        Ok((redis, replication))
    }

    fn submit(
        &self,
        redis: &mut Connection,
        mirror: &Mirror,
        writes: &Writes,
        wants_turn: bool,
    ) -> Result<Answer, RedisError> {
        let grows = writes.bodies.values().any(Option::is_some);
        let mut call = if grows { &self.growing } else { &self.other }.prepare_invoke();
        call.key(&self.keys).arg(mirror.number).arg(&mirror.nonce);
        call.arg(rand::random::<u64>()).arg(self.id).arg(wants_turn).arg(writes.records.len());
        for (key, value) in writes.records.iter().chain(&writes.bodies) {
            call.arg(key).arg(value.as_deref().unwrap_or_default());
        }
        call.invoke(redis)
    }

    /// The outer error is Redis's, the inner one the operation's.
    fn try_transact(
        &self,
        link: &mut Link,
        operation: &mut Operation,
    ) -> Result<Result<bool, Error>, RedisError> {
        let Link { address, connection, mirror, clock, audited, .. } = link;
        let (redis, replication) = match connection {
            Some(connected) => connected,
            None => connection.insert(self.connect(address)?),
        };
        if audited.elapsed() > AUDIT_INTERVAL {
            *audited = Instant::now();
            self.audit(redis)?;
        }
        let mut confirm = |redis: &mut Connection, number, is_own| match replication {
            Some(replication) => replication.confirm(redis, address, &self.keys[0], number, is_own),
            None => Ok(()),
        };
        let (start, mut fetched, mut caught_up) = (Instant::now(), Default::default(), false);
        for tries in 0.. {
            let (mut writes, mut outcome) = (Writes::default(), None);
            if let Some((then, read)) = *clock {
                let now = then + read.elapsed().as_millis() as Millis;
                let mut attempt = Attempt::new(mirror, now, redis, &self.keys[2], &mut fetched);
                let result = operation(&mut attempt);
                let missed_a_body;
                (writes, missed_a_body) = attempt.finish()?;
                if result.is_err() {
                    writes = Writes::default();
                }
                // The mirror was current during this call, which is all that a read needs.
                if caught_up && writes.is_empty() && !missed_a_body {
                    confirm(redis, mirror.number, false)?;
                    return Ok(result.map(|()| true));
                }
                outcome = Some(result);
            }
            let wants_turn = tries >= PATIENT_TRIES && !writes.is_empty();
            let (verdict, now, number, nonce, changes) =
                self.submit(redis, mirror, &writes, wants_turn)?;
            *clock = Some((now, Instant::now()));
            (mirror.number, mirror.nonce) = (number, nonce);
            match (verdict.as_str(), outcome) {
                ("current", Some(result)) => {
                    let has_written = !writes.is_empty();
                    mirror.apply(writes.records);
                    confirm(redis, mirror.number, has_written)?;
                    return Ok(result.map(|()| caught_up || has_written));
                }
                ("wait", _) => std::thread::sleep(Duration::from_millis(1)),
                ("reload", _) => {
                    mirror.clear();
                    fetched = Default::default();
                }
                _ => {}
            }
            let present = |value: Vec<u8>| Some(value).filter(|value| !value.is_empty());
            mirror.apply(changes.into_iter().map(|(key, value)| (key, present(value))));
            caught_up = true;
            if start.elapsed() > CONFLICT_DEADLINE {
                break;
            }
        }
        Ok(Err(Error::storage("other rollout servers keep changing the queue first")))
    }
}

impl Store for RedisStore {
    fn transact(&self, operation: &mut Operation) -> Result<bool, Error> {
        let link = &mut *self.link.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, why)) = link.failure.as_ref().filter(|f| f.0.elapsed() < REST_AFTER_FAILURE)
        {
            return Err(Error::storage(why));
        }
        // Whether a write that got no answer was applied is unknown, so it is not repeated here.
        self.try_transact(link, operation).unwrap_or_else(|error| {
            if error.code() == Some("OOM") {
                return Err(Error::StoreFull);
            }
            let why = format!("Redis at {}: {error}", link.address);
            (link.connection, link.failure) = (None, Some((Instant::now(), why.clone())));
            Err(Error::Storage(why))
        })
    }

    fn is_shared(&self) -> bool {
        true
    }
}
