//! An environment's options are one flat table, read as several sections that types share.

use std::collections::BTreeMap;

use schemars::{Schema, SchemaGenerator};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::secrets;

#[derive(Debug, thiserror::Error)]
pub enum OptionsError {
    #[error("there is no environment type `{name}`; the types are {known}")]
    UnknownKind { name: String, known: String },
    /// `problem` is in serde's words.
    #[error("{key}: {problem}")]
    Malformed { key: String, problem: String },
    /// Starts with the option's name.
    #[error("{0}")]
    Invalid(String),
}

impl OptionsError {
    /// The same error, for a table that sits under `key`.
    pub(crate) fn under(self, key: &str) -> Self {
        match self {
            Self::Malformed { key: inner, problem } => {
                Self::Malformed { key: format!("{key}.{inner}"), problem }
            }
            Self::Invalid(problem) => Self::Invalid(format!("{key}.{problem}")),
            Self::UnknownKind { .. } => self,
        }
    }
}

/// One option of an environment type.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OptionHelp {
    pub name: &'static str,
    /// Null when there is none.
    pub default: Value,
    pub meaning: &'static str,
    /// The values that it takes.
    #[serde(skip)]
    pub schema: Describe,
}

pub(crate) type Describe = fn(&mut SchemaGenerator) -> Schema;

pub(crate) trait Section: Default + Serialize + DeserializeOwned {
    /// Each option's name, meaning and type.
    const OPTIONS: &[(&str, &str, Describe)];
}

/// Declares a [`Section`], with each option's meaning, type and default in one place. A field after
/// `@` is no option: the type sets it once the section is read.
macro_rules! section {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[doc = $meaning:literal])+ $access:vis $option:ident: $type:ty = $default:expr,)*
            $(@ $(#[doc = $note:literal])+ $own_access:vis $own:ident: $own_type:ty,)*
        }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        $visibility struct $name {
            $($(#[doc = $meaning])+ $access $option: $type,)*
            $($(#[doc = $note])+ #[serde(skip)] $own_access $own: $own_type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($option: $default,)* $($own: Default::default(),)* }
            }
        }

        impl $crate::options::Section for $name {
            const OPTIONS: &[(&str, &str, $crate::options::Describe)] = &[$((
                stringify!($option),
                concat!($($meaning),+),
                schemars::SchemaGenerator::subschema_for::<$type>,
            ),)*];
        }
    };
}
pub(crate) use section;

/// Hands out the sections of a table, and notices the keys that none of them wanted.
#[derive(Default)]
pub(crate) struct Reader {
    unread: Map<String, Value>,
    resolved: Map<String, Value>,
    help: Vec<OptionHelp>,
    /// Other names for options.
    pub(crate) aliases: BTreeMap<String, String>,
    /// Kept for the end, because a misspelt key often breaks a rule and is the better thing to report.
    broken: Option<String>,
}

impl Reader {
    pub(crate) fn new(options: &Value) -> Result<Self, OptionsError> {
        match options {
            Value::Object(table) => Ok(Self { unread: table.clone(), ..Self::default() }),
            _ => Err(OptionsError::Invalid("options must be a table".into())),
        }
    }

    pub(crate) fn read<T: Section>(&mut self) -> Result<T, OptionsError> {
        self.read_over(T::default())
    }

    pub(crate) fn read_over<T: Section>(&mut self, defaults: T) -> Result<T, OptionsError> {
        let mut table = json!(defaults);
        for &(name, meaning, schema) in T::OPTIONS {
            let default = table[name].clone();
            self.help.push(OptionHelp { name, default, meaning: meaning.trim(), schema });
            if let Some(value) = self.unread.shift_remove(name) {
                self.require(name, !secrets::is_in(name, &value), secrets::RULE);
                table[name] = value;
            }
        }
        let section: T = serde_path_to_error::deserialize(&table).map_err(|error| {
            let (key, problem) = (error.path().to_string(), error.inner().to_string());
            OptionsError::Malformed { key, problem }
        })?;
        let written = json!(section);
        T::OPTIONS.iter().for_each(|(name, ..)| self.resolve(name, written[name].clone()));
        Ok(section)
    }

    /// An option as it was given, which is left for another section to read.
    pub(crate) fn peek(&self, name: &str) -> Option<&Value> {
        self.unread.get(name)
    }

    /// Sets what is written out for `name`.
    pub(crate) fn resolve(&mut self, name: &str, value: Value) {
        if !value.is_null() {
            self.resolved.insert(name.into(), value);
        }
    }

    /// Reads `alias` as `name`, unless both are there.
    pub(crate) fn accept_alias(&mut self, alias: &str, name: &str) {
        self.aliases.insert(alias.into(), name.into());
        if let Some(value) = self.unread.shift_remove(alias) {
            let alone = self.unread.insert(name.into(), value).is_none();
            self.require(alias, alone, &format!("be left out when {name} is set"));
        }
    }

    /// Refuses `name` with a reason, which helps more than the nearest known key.
    pub(crate) fn refuse(&mut self, name: &str, why: &str) {
        let absent = self.unread.shift_remove(name).is_none();
        self.require(name, absent, &format!("be left out: {why}"));
    }

    /// Unless it `holds`, the options are refused with "`option` must `rule`".
    pub(crate) fn require(&mut self, option: &str, holds: bool, rule: &str) {
        if !holds {
            self.broken.get_or_insert_with(|| format!("{option} must {rule}"));
        }
    }

    pub(crate) fn names(&self) -> Vec<&'static str> {
        self.help.iter().map(|help| help.name).collect()
    }

    pub(crate) fn into_help(self) -> Vec<OptionHelp> {
        self.help
    }

    /// The table with every default written out.
    pub(crate) fn finish(self) -> Result<Map<String, Value>, OptionsError> {
        if let Some(key) = self.unread.keys().next() {
            let known = Vec::from_iter(self.help.iter().map(|help| format!("`{}`", help.name)));
            let problem = format!("unknown field `{key}`, expected one of {}", known.join(", "));
            return Err(OptionsError::Malformed { key: key.clone(), problem });
        }
        self.broken.map_or(Ok(self.resolved), |problem| Err(OptionsError::Invalid(problem)))
    }
}

/// Whether `seconds` can be a timeout.
pub(crate) fn is_timeout(seconds: f64) -> bool {
    seconds > 0.0 && seconds <= 86_400.0
}

pub(crate) const TIMEOUT_RULE: &str = "be above 0 and at most 86400";
