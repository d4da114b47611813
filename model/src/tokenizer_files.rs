//! What a model's files say about its tokenizer, read in the order that transformers reads them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use crate::Error;
use crate::files::{CONFIG, read_optional_json, read_text};
use crate::template;

pub(crate) const TOKENIZER: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
const GENERATION: &str = "generation_config.json";
pub(crate) const DEFAULT_TEMPLATE: &str = "chat_template.jinja";
/// A folder with a `NAME.jinja` for each further template.
pub(crate) const NAMED_TEMPLATES: &str = "additional_chat_templates";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";

/// The files that are read if they are there, besides the named templates.
pub(crate) const OPTIONAL_FILES: [&str; 5] =
    [DEFAULT_TEMPLATE, SETTINGS, GENERATION, SPECIAL_TOKENS, ADDED_TOKENS];
/// Other programs build their tokenizers from these.
const SLOW_FILES: [&str; 3] = ["tokenizer.model", "vocab.json", "merges.txt"];

/// In the order in which they get ids, if they have none.
const USUAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub(crate) struct TokenizerFiles {
    pub(crate) tokenizer: tokenizers::Tokenizer,
    /// Each chat template's source, by name.
    pub(crate) templates: BTreeMap<String, String>,
    /// The special tokens, by the names that templates know them by.
    pub(crate) token_names: Map<String, Value>,
    pub(crate) stop_tokens: Vec<u32>,
    /// How the settings say that a reply is parsed, as JSON. Empty if they do not.
    pub(crate) reply_declaration: String,
}

impl TokenizerFiles {
    pub(crate) fn read(folder: &Path) -> Result<Self, Error> {
        let path = folder.join(TOKENIZER);
        let failure = |error: tokenizers::Error| Error::file(&path, error);
        let mut tokenizer: tokenizers::Tokenizer = read_text(&path)?.parse().map_err(failure)?;
        // Some files ask for truncation, which would cut prompts silently.
        tokenizer.with_padding(None).with_truncation(None).map_err(failure)?;

        let settings = Settings::read(folder)?;
        let added = settings.tokens_to_add(folder, &tokenizer)?;
        tokenizer.add_tokens(added).map_err(failure)?;

        let names = settings.named().map(|(name, token)| (name.to_owned(), token.content.into()));
        let names = Map::from_iter(names);
        let end = names.get("eos_token").and_then(Value::as_str);
        let mut stop_tokens = Vec::from_iter(end.and_then(|token| tokenizer.token_to_id(token)));
        for file in [CONFIG, GENERATION] {
            let config = read_optional_json::<Value>(&folder.join(file))?.unwrap_or_default();
            for declared in [&config["eos_token_id"], &config["text_config"]["eos_token_id"]] {
                let ids = declared.as_array().map_or(std::slice::from_ref(declared), Vec::as_slice);
                stop_tokens.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
            }
        }

        let keys = ["response_template", "response_schema"];
        let declared = keys.iter().find_map(|key| settings.0.get(*key).filter(|it| it.is_object()));

        Ok(Self {
            tokenizer,
            reply_declaration: declared.map(Value::to_string).unwrap_or_default(),
            templates: settings.templates(folder)?,
            token_names: names,
            stop_tokens,
        })
    }
}

/// Copies the tokenizer, the chat templates and the stop tokens of the model in `from`.
pub(crate) fn copy(from: &Path, to: &Path) -> Result<(), Error> {
    let mut names = template_files(from)?;
    names.extend([TOKENIZER].into_iter().chain(OPTIONAL_FILES).chain(SLOW_FILES).map(String::from));
    for name in names.iter().filter(|name| from.join(name).exists()) {
        // Not `fs::copy`, which would keep the permissions of a private or read-only cache.
        let source = from.join(name);
        let bytes = fs::read(&source).map_err(|error| Error::file(&source, error))?;
        let target = to.join(name);
        fs::create_dir_all(target.parent().unwrap_or(to))
            .and_then(|()| fs::write(&target, bytes))
            .map_err(|error| Error::file(&target, error))?;
    }
    // A model's own class rebuilds parts of tokenizer.json, and may then encode a text otherwise.
    let path = to.join(SETTINGS);
    let mut settings = with_class_defaults(read_optional_json(&path)?.unwrap_or_default());
    settings.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
    settings.entry("model_input_names").or_insert(json!(["input_ids", "attention_mask"]));
    settings.shift_remove("auto_map");
    fs::write(&path, format!("{:#}\n", json!(settings))).map_err(|error| Error::file(&path, error))
}

pub(crate) fn has_default_template(folder: &Path) -> bool {
    Settings::read(folder)
        .and_then(|settings| settings.templates(folder))
        .is_ok_and(|all| all.contains_key(template::DEFAULT))
}

/// The name of the template in `file`, a path within a model's folder, if it holds a named one.
pub(crate) fn template_name(file: &str) -> Option<&str> {
    file.strip_prefix(NAMED_TEMPLATES)?.strip_prefix('/')?.strip_suffix(".jinja")
}

/// The files of the named templates, as paths within `folder`.
fn template_files(folder: &Path) -> Result<Vec<String>, Error> {
    let path = folder.join(NAMED_TEMPLATES);
    let mut files = Vec::new();
    if path.is_dir() {
        for entry in fs::read_dir(&path).map_err(|error| Error::file(&path, error))? {
            let name = entry.map_err(|error| Error::file(&path, error))?.file_name();
            files.push(format!("{NAMED_TEMPLATES}/{}", name.display()));
        }
    }
    files.retain(|file| template_name(file).is_some());
    Ok(files)
}

/// A tokenizer's class has special tokens of its own, for where its settings are silent.
fn with_class_defaults(mut settings: Map<String, Value>) -> Map<String, Value> {
    let class = settings.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
    let defaults: &[_] = match class.trim_end_matches("Fast") {
        "LlamaTokenizer" => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
        "GPT2Tokenizer" => &["bos_token", "eos_token", "unk_token"].map(|n| (n, "<|endoftext|>")),
        "Qwen2Tokenizer" => &["eos_token", "unk_token", "pad_token"].map(|n| (n, "<|endoftext|>")),
        _ => &[],
    };
    for &(name, token) in defaults {
        settings.entry(name).or_insert(token.into());
    }
    settings
}

/// A token as settings give it: its text alone, or an object with its flags.
fn token(value: &Value, is_special: bool) -> Option<AddedToken> {
    let content = value.as_str().or(value["content"].as_str())?;
    let flag = |name: &str| value[name].as_bool();
    let is_special = is_special || flag("special") == Some(true);
    Some(
        AddedToken::from(content, is_special)
            .single_word(flag("single_word") == Some(true))
            .lstrip(flag("lstrip") == Some(true))
            .rstrip(flag("rstrip") == Some(true))
            .normalized(flag("normalized").unwrap_or(!is_special)),
    )
}

/// `tokenizer_config.json`, with what older models keep in `special_tokens_map.json`.
struct Settings(Map<String, Value>);

impl Settings {
    fn read(folder: &Path) -> Result<Self, Error> {
        let read = |name| read_optional_json::<Map<_, _>>(&folder.join(name));
        let mut settings = read(SETTINGS)?.unwrap_or_default();
        if !settings.contains_key("added_tokens_decoder") {
            settings.extend(read(SPECIAL_TOKENS)?.unwrap_or_default());
        }
        Ok(Self(with_class_defaults(settings)))
    }

    /// The special tokens that have names, by which templates refer to them.
    fn named(&self) -> impl Iterator<Item = (&str, AddedToken)> {
        let usual = USUAL_NAMES.into_iter().filter_map(|name| self.0.get_key_value(name));
        let is_other = |name: &str| name.ends_with("_token") && !USUAL_NAMES.contains(&name);
        let others = self.0.iter().filter(move |(name, _)| is_other(name));
        let extra = self.0.get("extra_special_tokens").and_then(Value::as_object);
        let all = usual.chain(others).chain(extra.into_iter().flatten());
        all.filter_map(|(name, value)| Some((name.as_str(), token(value, true)?)))
    }

    fn unnamed(&self) -> impl Iterator<Item = AddedToken> {
        let mut lists = ["extra_special_tokens", "additional_special_tokens"]
            .into_iter()
            .filter_map(|key| self.0.get(key)?.as_array());
        let list = lists.find(|list| !list.is_empty());
        list.into_iter().flatten().filter_map(|value| token(value, true))
    }

    /// The tokens that `tokenizer.json` lacks or flags otherwise, in the order of their ids.
    fn tokens_to_add(
        &self,
        folder: &Path,
        tokenizer: &tokenizers::Tokenizer,
    ) -> Result<Vec<AddedToken>, Error> {
        let known = tokenizer.get_added_vocabulary().get_vocab();
        let named = Vec::from_iter(self.named().map(|(_, token)| token));
        let special = Vec::from_iter(named.iter().cloned().chain(self.unnamed()));
        let is_among = |all: &[AddedToken], text: &str| all.iter().any(|one| one.content == text);

        let mut by_id = BTreeMap::new();
        if let Some(listed) = self.0.get("added_tokens_decoder") {
            let failure = |problem: String| {
                Error::file(&folder.join(SETTINGS), format!("`added_tokens_decoder`: {problem}"))
            };
            let listed = BTreeMap::<u32, Value>::deserialize(listed);
            for (id, value) in listed.map_err(|error| failure(error.to_string()))? {
                let is_named = value["content"].as_str().is_some_and(|text| is_among(&named, text));
                let missing = || failure(format!("token {id} has no `content`"));
                by_id.insert(id, token(&value, is_named).ok_or_else(missing)?);
            }
        } else {
            let listed = read_optional_json::<BTreeMap<String, u32>>(&folder.join(ADDED_TOKENS))?;
            for (text, id) in listed.unwrap_or_default() {
                if !known.contains_key(&text) {
                    by_id.insert(id, AddedToken::from(&text, is_among(&special, &text)));
                }
            }
        }
        let mut tokens = Vec::from_iter(by_id.into_values());
        for token in special {
            if !known.contains_key(&token.content) && !is_among(&tokens, &token.content) {
                tokens.push(token);
            }
        }
        Ok(tokens)
    }

    /// Each template's source, by name. Any in a file of its own hides all in the settings.
    fn templates(&self, folder: &Path) -> Result<BTreeMap<String, String>, Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "`chat_template` is neither a template nor a list of them")]
        enum Stated {
            One(String),
            List(Vec<Named>),
            ByName(BTreeMap<String, String>),
        }
        #[derive(Deserialize)]
        struct Named {
            name: String,
            template: String,
        }

        let mut sources = BTreeMap::new();
        if folder.join(DEFAULT_TEMPLATE).exists() {
            sources.insert(template::DEFAULT.into(), read_text(&folder.join(DEFAULT_TEMPLATE))?);
        }
        for file in template_files(folder)? {
            let name = template_name(&file).unwrap_or_default();
            sources.insert(name.to_owned(), read_text(&folder.join(&file))?);
        }
        let stated = self.0.get("chat_template").filter(|stated| !stated.is_null());
        let Some(stated) = stated.filter(|_| sources.is_empty()) else { return Ok(sources) };
        let stated = Stated::deserialize(stated);
        Ok(match stated.map_err(|error| Error::file(&folder.join(SETTINGS), error))? {
            Stated::One(source) => [(template::DEFAULT.into(), source)].into(),
            Stated::List(all) => all.into_iter().map(|one| (one.name, one.template)).collect(),
            Stated::ByName(all) => all,
        })
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    /// A model's folder whose `tokenizer.json` knows `a`, `b`, `<s>` and `<x>`, as ids 0 to 3.
    fn folder(files: &[(&str, Value)]) -> TempDir {
        let folder = TempDir::new().unwrap();
        let tokenizer = json!({
            "added_tokens": [{
                "id": 3, "content": "<x>", "special": false, "single_word": false,
                "lstrip": false, "rstrip": false, "normalized": false,
            }],
            "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "<s>": 2}, "merges": []},
        });
        fs::create_dir(folder.path().join(NAMED_TEMPLATES)).unwrap();
        for (name, contents) in files.iter().chain([&(TOKENIZER, tokenizer)]) {
            let text = contents.as_str().map_or_else(|| contents.to_string(), str::to_owned);
            fs::write(folder.path().join(name), text).unwrap();
        }
        folder
    }

    fn read(files: &[(&str, Value)]) -> TokenizerFiles {
        TokenizerFiles::read(folder(files).path()).unwrap()
    }

    fn ids(files: &TokenizerFiles, text: &str) -> Vec<u32> {
        files.tokenizer.encode_fast(text, false).unwrap().get_ids().into()
    }

    fn render(files: &TokenizerFiles, kwargs: Value) -> Result<String, Error> {
        let template = template::Template::new(files.templates.clone(), files.token_names.clone())?;
        template.render(&[], kwargs.as_object().unwrap())
    }

    #[test]
    fn tokens_that_only_the_settings_list_are_tokens() {
        let settings = json!({
            "added_tokens_decoder": {
                "5": {"content": "<end>"},
                "4": {"content": "<think>", "special": false},
                "3": {"content": "<x>", "special": true},
            },
            "bos_token": {"__type": "AddedToken", "content": "<s>"},
            "eos_token": "<end>",
            "additional_special_tokens": ["<more>"],
        });
        let files = read(&[(SETTINGS, settings), (SPECIAL_TOKENS, json!({"eos_token": "b"}))]);
        let ids = ids(&files, "<s>a<think><x><more><end>");
        assert_eq!(ids, [2, 0, 4, 3, 6, 5]);
        assert_eq!(files.tokenizer.decode(&ids, true).unwrap(), "a <think>");
        assert_eq!(files.stop_tokens, [5]);
    }

    #[test]
    fn older_models_keep_their_tokens_in_files_of_their_own() {
        let settings = json!({
            "tokenizer_class": "LlamaTokenizerFast", "unk_token": null, "eos_token": "b",
            "extra_special_tokens": {"tool_token": "<x>"},
            "chat_template": "{{ bos_token }}{{ eos_token }}{{ unk_token }}{{ tool_token }}",
        });
        let files = read(&[
            (SETTINGS, settings),
            (SPECIAL_TOKENS, json!({"eos_token": {"content": "<end>"}})),
            (ADDED_TOKENS, json!({"<end>": 5, "<y>": 4})),
        ]);
        assert_eq!(render(&files, json!({})).unwrap(), "<s><end><x>");
        assert_eq!(ids(&files, "<y><end>"), [4, 5]);
        assert_eq!(files.stop_tokens, [5]);
    }

    #[test]
    fn tools_choose_the_template_for_them_wherever_it_is_kept_and_in_a_copy() {
        let listed = json!([
            {"name": "tool_use", "template": "tools"},
            {"name": "default", "template": "plain"},
        ]);
        let in_files = [
            (SETTINGS, json!({"chat_template": "stale"})),
            (DEFAULT_TEMPLATE, json!("plain")),
            ("additional_chat_templates/tool_use.jinja", json!("tools")),
        ];
        for files in [&[(SETTINGS, json!({"chat_template": listed}))][..], &in_files] {
            let copied = TempDir::new().unwrap();
            copy(folder(files).path(), copied.path()).unwrap();
            for files in [read(files), TokenizerFiles::read(copied.path()).unwrap()] {
                assert_eq!(render(&files, json!({"tools": null})).unwrap(), "plain");
                assert_eq!(render(&files, json!({"tools": []})).unwrap(), "tools");
            }
        }
    }

    #[test]
    fn templates_without_a_default_are_chosen_by_name() {
        let files = read(&[(SETTINGS, json!({"chat_template": {"rag": "cited", "bad": "{% x"}}))]);
        assert_eq!(render(&files, json!({"chat_template": "rag"})).unwrap(), "cited");
        let error = render(&files, json!({})).unwrap_err().to_string();
        assert!(error.contains("bad, rag"), "{error}");
        let error = render(&files, json!({"chat_template": "bad"})).unwrap_err().to_string();
        assert!(error.contains("syntax error"), "{error}");
    }
}
