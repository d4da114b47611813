/// Messages that are also kept in the store's records or printed as JSON.
const WITH_SERDE: [&str; 17] = [
    "Activity",
    "Checkpoint",
    "Counts",
    "Environment",
    "Errand",
    "Flow",
    "OutsideSource",
    "Plan",
    "Profile",
    "Question",
    "RequestedEvaluation",
    "Round",
    "Stage",
    "StatusResponse",
    "TicketId",
    "Version",
    "Worker",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=rollcage");
    let files =
        protox::compile(["rollcage/v1/inference.proto", "rollcage/v1/rollout.proto"], ["."])?;
    let descriptors = std::path::Path::new(&std::env::var("OUT_DIR")?).join("descriptors.bin");
    std::fs::write(descriptors, prost::Message::encode_to_vec(&files))?;
    let mut builder =
        tonic_prost_build::configure().bytes(".rollcage.v1.WeightsChunk").btree_map(".");
    for message in WITH_SERDE {
        let derive = "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]";
        builder = builder.message_attribute(format!(".rollcage.v1.{message}"), derive);
    }
    // An adapter's version is stored and printed without these.
    for field in ["whole_step", "index", "or_newer"] {
        let skip = r#"#[serde(skip_serializing_if = "crate::is_default")]"#;
        builder = builder.field_attribute(format!(".rollcage.v1.Version.{field}"), skip);
    }
    Ok(builder.compile_fds(files)?)
}
