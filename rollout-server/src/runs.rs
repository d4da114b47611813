//! The runs that one Redis holds: listing them, and removing one with its weights. All of it blocks.

use rollcage_storage::{Failure, Location, Storage, StorageError};

use crate::ledger::{self, StoredRun, check_name};
use crate::store::RedisStore;
use crate::{Error, QueueSettings};

/// In a run's folder of weights, the file that ties it to its queue.
pub(crate) const ID_FILE: &str = "id";

/// Where the run `name` keeps its weights, within a place that runs share.
pub(crate) fn weights_of(name: &str, shared: &Location) -> Location {
    shared.join(&format!("weights-{name}"))
}

fn apply<T>(
    store: &RedisStore,
    operation: impl Fn(&mut ledger::Ledger) -> Result<T, Error>,
) -> Result<T, Error> {
    ledger::apply(store, QueueSettings::default(), operation)
}

/// By name.
pub fn list_runs(url: &str) -> Result<Vec<StoredRun>, Error> {
    let describe = |name: String| {
        apply(&RedisStore::unchecked(url, &name)?, |ledger| ledger.stored_run(&name))
    };
    RedisStore::namespaces(url)?.into_iter().map(describe).collect()
}

/// What becomes of a removed run's weights.
pub enum Weights {
    Kept,
    /// From within this place, or else from where its last server had them.
    Removed(Option<Location>),
}

fn unremovable(error: StorageError) -> Error {
    Error::Unworkable(format!("cannot remove the weights in {error}"))
}

/// `None` if an earlier removal has already taken them. Another run's files are never touched.
async fn open_weights(
    run: &StoredRun,
    place: &Location,
    id: Option<&str>,
) -> Result<Option<Storage>, Error> {
    let is_absent = matches!(place, Location::Folder(folder) if !folder.is_dir());
    let storage = if is_absent { None } else { Some(Storage::open(place).map_err(unremovable)?) };
    let found = match &storage {
        Some(storage) => match storage.get(ID_FILE).await {
            Err(error) if error.kind == Failure::NotFound => None,
            found => Some(found.map_err(unremovable)?),
        },
        None => None,
    };
    match found {
        Some(found) if Some(&found[..]) == id.map(str::as_bytes) => Ok(storage),
        None if run.is_half_removed => Ok(None),
        _ => Err(Error::Unworkable(format!(
            "the weights of `{}` are not in {place}; give the --weights that its server had, or --keep-weights",
            run.name
        ))),
    }
}

/// Gives the place whose weights were removed. If it is cut short, it can be run again.
pub async fn remove_run(
    url: &str,
    name: &str,
    weights: Weights,
) -> Result<Option<Location>, Error> {
    check_name(name, "a run")?;
    if !RedisStore::namespaces(url)?.contains(name) {
        return Err(Error::NotFound(format!(
            "this Redis holds no run `{name}`; see `rollcage runs list`"
        )));
    }
    let store = RedisStore::unchecked(url, name)?;
    let (run, id) =
        apply(&store, |ledger| Ok((ledger.stored_run(name)?, ledger.weight_store_id()?)))?;
    run.require_idle()?;
    let unknown = || {
        Error::Unworkable(format!(
            "the run `{name}` does not say where its weights are; give --weights, or --keep-weights"
        ))
    };
    let place = match weights {
        Weights::Kept => None,
        Weights::Removed(Some(shared)) => Some(weights_of(name, &shared)),
        Weights::Removed(None) => {
            Some(run.weights.as_ref().and_then(|place| place.parse().ok()).ok_or_else(unknown)?)
        }
    };
    let storage = match &place {
        Some(place) => open_weights(&run, place, id.as_deref()).await?,
        None => None,
    };
    apply(&store, |ledger| ledger.begin_removal(name))?;
    if let Some(storage) = storage {
        let files = storage.list().await.map_err(unremovable)?;
        // The last is how a second try would know the folder.
        for file in
            files.iter().map(String::as_str).filter(|file| *file != ID_FILE).chain([ID_FILE])
        {
            storage.delete(file).await.map_err(unremovable)?;
        }
    }
    if let Some(Location::Folder(folder)) = &place {
        std::fs::remove_dir(folder).ok();
    }
    store.erase()?;
    Ok(place)
}
