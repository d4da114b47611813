//! Calls that share a transaction.

use std::sync::atomic::{AtomicUsize, Ordering};

use futures::FutureExt;
use futures::future::join_all;

use super::batch::MAX_BODY_BYTES;
use super::*;
use crate::store::Operation;
use crate::store::contract::{NewStore, TestStore, on_both_stores};

struct Counted {
    store: TestStore,
    transactions: AtomicUsize,
}

impl Store for Counted {
    fn transact(&self, operation: &mut Operation) -> Result<bool, Error> {
        self.transactions.fetch_add(1, Ordering::Relaxed);
        self.store.transact(operation)
    }

    fn is_shared(&self) -> bool {
        self.store.is_shared()
    }
}

struct Bench {
    counted: Arc<Counted>,
    queue: Queue,
}

impl Bench {
    fn new(store: NewStore) -> Self {
        let counted = Arc::new(Counted { store: store(), transactions: 0.into() });
        Self { queue: Queue::new(counted.clone(), QueueSettings::default()), counted }
    }

    /// Makes `count` calls that all wait at once. Returns their answers and the transactions made.
    #[tokio::main]
    async fn at_once<T: Send + 'static>(
        &self,
        count: usize,
        operation: fn(usize, &mut Ledger) -> Result<T, Error>,
    ) -> (Vec<Result<T, Error>>, usize) {
        let turn = self.queue.turn.lock().await;
        let call = |number| self.queue.apply(move |ledger| operation(number, ledger));
        let mut calls = Vec::from_iter((0..count).map(|number| Box::pin(call(number))));
        for call in &mut calls {
            assert!(call.now_or_never().is_none());
        }
        let before = self.counted.transactions.load(Ordering::Relaxed);
        drop(turn);
        let answers = join_all(calls).await;
        (answers, self.counted.transactions.load(Ordering::Relaxed) - before)
    }

    fn keys(&self) -> Vec<String> {
        self.queue.apply_blocking(|ledger| ledger.records().keys("", 99)).unwrap()
    }

    fn has_body(&self, key: &str) -> bool {
        self.queue.apply_blocking(|ledger| ledger.records().body(key)).unwrap().is_some()
    }
}

fn a_call_that_fails_leaves_nothing_and_the_others_see_each_other(store: NewStore) {
    let bench = Bench::new(store);
    let (answers, transactions) = bench.at_once(6, |number, ledger| {
        let records = ledger.records();
        let seen = records.get("last")?;
        records.put("last", b"passing")?;
        records.put("last", &[number as u8])?;
        records.put(&format!("own/{number}"), b"x")?;
        records.put_body(&number.to_string(), b"x")?;
        if number % 2 == 0 {
            return Ok(seen);
        }
        records.delete("own/0")?;
        records.delete_body("0")?;
        Err(Error::Fenced)
    });
    assert_eq!(transactions, 1);
    let seen = Vec::from_iter(answers.into_iter().map(Result::ok));
    assert_eq!(seen, [Some(None), None, Some(Some(vec![0])), None, Some(Some(vec![2])), None]);
    assert_eq!(bench.keys(), ["last", "own/0", "own/2", "own/4"]);
    assert_eq!(["0", "1", "2", "5"].map(|key| bench.has_body(key)), [true, false, true, false]);
}

fn large_bodies_make_several_batches_and_each_call_is_applied_once(store: NewStore) {
    let bench = Bench::new(store);
    let (answers, transactions) = bench.at_once(7, |number, ledger| {
        let records = ledger.records();
        let earlier = records.get("count")?.map_or(0, |bytes| bytes.len());
        records.put("count", &vec![0; earlier + 1])?;
        records.put_body(&number.to_string(), &vec![1; MAX_BODY_BYTES / 2]).map(|()| earlier)
    });
    assert_eq!(transactions, 3);
    assert_eq!(Vec::from_iter(answers.into_iter().map(Result::unwrap)), [0, 1, 2, 3, 4, 5, 6]);
}

fn a_call_that_is_given_up_while_it_waits_is_never_run(store: NewStore) {
    let bench = Bench::new(store);
    let turn = bench.queue.turn.try_lock().unwrap();
    let given_up = bench.queue.apply(|ledger| ledger.records().put("given-up", b"x"));
    assert!(given_up.now_or_never().is_none());
    drop(turn);
    bench.at_once(1, |_, ledger| ledger.records().put("kept", b"x"));
    assert_eq!(bench.keys(), ["kept"]);
}

#[tokio::test]
async fn a_caller_that_stops_polling_holds_up_no_other() {
    let Bench { queue, .. } = Bench::new(TestStore::embedded);
    let mut stalled = queue.apply_apart(|_| Ok(()));
    assert!((&mut stalled).now_or_never().is_none());
    let other = tokio::time::timeout(Duration::from_secs(60), queue.apply(|_| Ok(())));
    other.await.expect("the stalled call holds the turn").unwrap();
    stalled.await.unwrap();
}

on_both_stores!(
    a_call_that_fails_leaves_nothing_and_the_others_see_each_other,
    large_bodies_make_several_batches_and_each_call_is_applied_once,
    a_call_that_is_given_up_while_it_waits_is_never_run,
);

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn a_full_redis_refuses_only_the_calls_that_add_bodies() {
    let bench = Bench::new(TestStore::redis);
    bench.at_once(1, |_, ledger| ledger.records().put_body("old", b"x"));
    bench.counted.store.fill();
    let (answers, _) = bench.at_once(2, |number, ledger| match number {
        0 => ledger.records().put_body("new", b"x"),
        _ => ledger.records().delete_body("old"),
    });
    assert!(matches!(answers[..], [Err(Error::StoreFull), Ok(())]));
    assert_eq!(["old", "new"].map(|key| bench.has_body(key)), [false, false]);
    assert_eq!(bench.keys(), ["full"]);
}
