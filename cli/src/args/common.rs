//! The arguments that every command of both programs takes.

use clap::builder::BoolishValueParser;

#[derive(clap::Args)]
pub(crate) struct Output {
    /// Print JSON alone on standard output, one object a line
    #[arg(long, global = true, env = "ROLLCAGE_JSON", value_parser = BoolishValueParser::new())]
    pub(crate) json: bool,
    /// Log level, or a tracing filter
    #[arg(long, global = true, env = "ROLLCAGE_LOG", default_value = "warn,rollcage=info")]
    pub(crate) log: String,
}
