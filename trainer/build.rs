fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=ranks.proto");
    Ok(tonic_prost_build::configure().compile_fds(protox::compile(["ranks.proto"], ["."])?)?)
}
