//! What every store has to do, and the stores that the ledger's tests run on.

use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tempfile::TempDir;

use super::*;

/// Declares each of the named `fn(TestStore)` as a test on both stores.
macro_rules! on_both_stores {
    ($($test:ident),* $(,)?) => {
        mod embedded {
            $(#[test] fn $test() { super::$test($crate::store::contract::TestStore::embedded) })*
        }
        mod redis {
            $(
                #[test]
                #[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
                fn $test() { super::$test($crate::store::contract::TestStore::redis) }
            )*
        }
    };
}
pub(crate) use on_both_stores;

pub(crate) type NewStore = fn() -> TestStore;

struct Redis {
    child: Child,
    folder: TempDir,
}

impl Redis {
    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new("redis-server");
        command.args(["--port", "0", "--save", "", "--unixsocket", "socket"]).current_dir(&folder);
        let child = command
            .stdout(Stdio::null())
            .spawn()
            .expect("redis-server is needed; run scripts/test");
        let redis = Self { child, folder };
        while ::redis::Client::open(redis.url()).unwrap().get_connection().is_err() {
            std::thread::sleep(Duration::from_millis(5));
        }
        redis
    }

    fn url(&self) -> String {
        format!("redis+unix://{}/socket", self.folder.path().display())
    }

    /// It persists nothing, which these tests do not need.
    fn open(&self, namespace: &str) -> RedisStore {
        RedisStore::open(&self.url(), namespace, 0, true).unwrap()
    }

    fn run(&self, words: &str) {
        let (name, args) = words.split_once(' ').unwrap();
        let mut connection = ::redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        ::redis::cmd(name).arg(Vec::from_iter(args.split(' '))).exec(&mut connection).unwrap();
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

/// On Redis it is two replicas, which take turns unevenly.
pub(crate) struct TestStore {
    replicas: Vec<Box<dyn Store>>,
    calls: AtomicUsize,
    redis: Option<Redis>,
}

impl TestStore {
    pub(crate) fn embedded() -> Self {
        Self { replicas: vec![Box::new(EmbeddedStore::in_memory())], calls: 0.into(), redis: None }
    }

    /// From now on Redis refuses bodies.
    pub(crate) fn fill(&self) {
        self.redis.as_ref().unwrap().run("CONFIG SET maxmemory 1");
    }

    pub(crate) fn redis() -> Self {
        let redis = Redis::start();
        let replica = |_| Box::new(redis.open("test")) as _;
        Self { replicas: (0..2).map(replica).collect(), calls: 0.into(), redis: Some(redis) }
    }
}

impl Store for TestStore {
    fn transact(&self, operation: &mut Operation) -> Result<bool, Error> {
        let turn = self.calls.fetch_add(1, Ordering::Relaxed).count_ones() as usize;
        self.replicas[turn % self.replicas.len()].transact(operation)
    }

    fn is_shared(&self) -> bool {
        self.redis.is_some()
    }
}

fn run<T>(
    store: &dyn Store,
    operation: impl Fn(&mut dyn Records) -> Result<T, Error>,
) -> Result<T, Error> {
    let mut answer = None;
    store.transact(&mut |records| operation(records).map(|value| answer = Some(value)))?;
    Ok(answer.unwrap())
}

fn keys_are_ordered_and_a_transaction_sees_its_own_writes(new: NewStore) {
    let store = new();
    run(&store, |r| ["a/3", "a/1", "a/5", "b/1"].iter().try_for_each(|key| r.put(key, b"x")))
        .unwrap();
    let keys = run(&store, |r| {
        r.delete("a/1")?;
        r.put("a/4", b"y")?;
        r.put("a/3", b"z")?;
        r.put_body("a/2", b"body")?;
        assert_eq!((r.get("a/1")?, r.body("a/2")?), (None, Some(b"body".to_vec())));
        r.keys("a/", 2)
    });
    assert_eq!(keys.unwrap(), ["a/3", "a/4"]);
    for _ in 0..3 {
        assert_eq!(run(&store, |r| r.keys("a/", 9)).unwrap(), ["a/3", "a/4", "a/5"]);
    }
}

fn a_transaction_that_fails_leaves_nothing(new: NewStore) {
    let store = new();
    let failed = run(&store, |r| {
        r.put("a", b"x").and(r.put_body("b", b"x")).and(Err::<(), _>(Error::Fenced))
    });
    assert!(matches!(failed, Err(Error::Fenced)));
    assert_eq!(run(&store, |r| Ok((r.get("a")?, r.body("b")?))).unwrap(), (None, None));
}

fn transactions_from_many_threads_happen_one_after_another(new: NewStore) {
    let store = new();
    let increment = |records: &mut dyn Records| {
        let count = records.get("count")?.map_or(0, |bytes| bytes.len());
        records.put("count", &vec![0; count + 1]).map(|()| count)
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..200).for_each(|_| assert!(run(&store, increment).is_ok())));
        }
    });
    assert_eq!(run(&store, increment).unwrap(), 800);
}

on_both_stores!(
    keys_are_ordered_and_a_transaction_sees_its_own_writes,
    a_transaction_that_fails_leaves_nothing,
    transactions_from_many_threads_happen_one_after_another,
);

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn a_slow_transaction_is_not_starved_by_a_busy_replica() {
    let (store, is_done) = (TestStore::redis(), std::sync::atomic::AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                run(&*store.replicas[0], |r| r.put("busy", &rand::random::<[u8; 8]>())).unwrap();
            }
        });
        let slow = run(&*store.replicas[1], |records| {
            std::thread::sleep(Duration::from_millis(50));
            records.put("slow", b"x")
        });
        is_done.store(true, Ordering::Relaxed);
        slow.unwrap();
    });
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn a_mirror_notices_a_history_that_went_back_and_grew_again() {
    let TestStore { replicas, redis, .. } = &TestStore::redis();
    run(&*replicas[0], |r| r.put("lost", b"x")).unwrap();
    redis.as_ref().unwrap().run("FLUSHALL SYNC");
    for key in ["new", "newer"] {
        run(&*replicas[1], |r| r.put(key, b"x")).unwrap();
    }
    assert_eq!(run(&*replicas[0], |r| r.keys("", 9)).unwrap(), ["new", "newer"]);
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn a_replica_that_falls_past_the_journal_catches_up_and_namespaces_are_apart() {
    let TestStore { replicas, redis, .. } = &TestStore::redis();
    run(&*replicas[0], |r| r.put("0", b"x")).unwrap();
    for number in 1..5000 {
        run(&*replicas[1], |r| {
            r.delete(&(number - 1).to_string()).and(r.put(&number.to_string(), b"x"))
        })
        .unwrap();
    }
    assert_eq!(run(&*replicas[0], |r| r.keys("", 9)).unwrap(), ["4999"]);
    let other = redis.as_ref().unwrap().open("other");
    assert_eq!(run(&other, |r| r.keys("", 9)).unwrap(), [""; 0]);
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn a_full_redis_refuses_bodies_whole_and_still_lets_them_be_freed() {
    let store = TestStore::redis();
    run(&store, |r| r.put_body("old", b"x")).unwrap();
    store.fill();
    assert!(matches!(
        run(&store, |r| r.put("a", b"x").and(r.put_body("new", b"x"))),
        Err(Error::StoreFull)
    ));
    run(&store, |r| r.put("b", b"x").and(r.delete_body("old"))).unwrap();
    assert_eq!(
        run(&store, |r| Ok((r.keys("", 9)?, r.body("old")?))).unwrap(),
        (vec!["b".into()], None)
    );
}
