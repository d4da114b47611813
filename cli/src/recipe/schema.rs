//! The JSON Schema of a recipe, from the same types that read one.

use rollcage_envs::EnvironmentType;
use rollcage_proto::OUTSIDE_KIND;
use rollcage_rollout_server::OutsideSettings;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use super::Recipe;

impl Recipe {
    /// Draft 7, which is what editors' TOML plug-ins read.
    pub(crate) fn schema() -> Value {
        let settings = SchemaSettings::draft07()
            .with(|settings| settings.inline_subschemas = true)
            .with_transform(RecursiveTransform(tidy));
        let mut schema = settings.into_generator().into_root_schema_for::<Self>().to_value();
        schema["title"] = "Rollcage recipe".into();
        schema["description"] = "What `rollcage run` trains, on what, and how.".into();
        schema
    }
}

/// TOML has no null, a section's defaults are beside its keys, and a comment's lines are one text.
fn tidy(schema: &mut Schema) {
    if schema.get("default").is_some_and(|default| default.is_null() || default.is_object()) {
        schema.remove("default");
    }
    if let Some(Value::String(text)) = schema.get_mut("description") {
        *text = text.replace('\n', " ");
    }
}

/// A section's options are those of its `type`, or else of the type that it is named after.
pub(super) fn environments(generator: &mut SchemaGenerator) -> Schema {
    let mut types = Map::new();
    for kind in EnvironmentType::all() {
        let options = Map::from_iter(kind.options().into_iter().map(|option| {
            let mut schema = (option.schema)(generator);
            schema.insert("description".into(), option.meaning.into());
            schema.insert("default".into(), option.default);
            (option.name.into(), schema.to_value())
        }));
        let section = json!({"description": kind.summary, "properties": options, "additionalProperties": false});
        types.insert(kind.name.into(), section);
    }
    let mut outside = generator.subschema_for::<OutsideSettings>().to_value();
    outside["description"] = "An Atropos environment, which pushes its own groups".into();
    types.insert(OUTSIDE_KIND.into(), outside);

    let names = Vec::from_iter(types.keys().cloned());
    let reference = |name: &str| json!({"$ref": format!("#/definitions/{name}")});
    let by_type = names.iter().map(
        |name| json!({"if": {"properties": {"type": {"const": name}}}, "then": reference(name)}),
    );
    let typed = json!({
        "type": "object",
        "required": ["type"],
        "properties": {"type": {"enum": names}},
        "allOf": Vec::from_iter(by_type),
    });
    let by_name = names.iter().map(|name| {
        let section = json!({"type": "object", "if": {"required": ["type"]}, "then": reference("typed"), "else": reference(name)});
        (name.clone(), section)
    });
    for (name, mut section) in types {
        section["properties"]["type"] = json!({"const": name});
        generator.definitions_mut().insert(name, section);
    }
    generator.definitions_mut().insert("typed".into(), typed);
    json_schema!({
        "type": "object",
        "properties": Map::from_iter(by_name),
        "additionalProperties": reference("typed"),
    })
}
