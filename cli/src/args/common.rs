//! The arguments that every command of both programs takes.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use rollcage_telemetry::LogFormat;
use rollcage_transport::access::{Access, Tls, TlsFiles, Token};

/// It has no flag, since other users can read a command line.
const TOKEN_VARIABLE: &str = "ROLLCAGE_TOKEN";
const ACCESS: &str = "Access";

#[derive(clap::Args)]
pub(crate) struct Output {
    /// Print JSON alone on standard output, one object a line
    #[arg(long, global = true, env = "ROLLCAGE_JSON", value_parser = BoolishValueParser::new())]
    pub(crate) json: bool,
    /// Log level, or a tracing filter
    #[arg(long, global = true, env = "ROLLCAGE_LOG", default_value = "warn,rollcage=info")]
    pub(crate) log: String,
    /// How logs are written on standard error
    #[arg(long, global = true, value_name = "FORMAT", env = "ROLLCAGE_LOG_FORMAT", default_value = "text", value_parser = log_formats())]
    pub(crate) log_format: LogFormat,
    #[command(flatten)]
    pub(crate) credentials: Credentials,
}

fn log_formats() -> impl TypedValueParser<Value = LogFormat> {
    PossibleValuesParser::new(["text", "json"])
        .map(|name| if name == "json" { LogFormat::Json } else { LogFormat::Text })
}

#[derive(clap::Args)]
pub(crate) struct Credentials {
    /// The token to ask of callers and to send to other roles [default: the value of ROLLCAGE_TOKEN]
    #[arg(long, global = true, help_heading = ACCESS, value_name = "FILE", env = "ROLLCAGE_TOKEN_FILE")]
    token_file: Option<PathBuf>,
    /// With no token, let in other users and other machines. Anyone who can reach it can then run programs on the hosts
    #[arg(long, global = true, help_heading = ACCESS, env = "ROLLCAGE_ALLOW_NO_TOKEN", value_parser = BoolishValueParser::new())]
    allow_no_token: bool,
    /// Serve TLS with this certificate chain, in PEM
    #[arg(long, global = true, help_heading = ACCESS, value_name = "FILE", env = "ROLLCAGE_TLS_CERT")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, global = true, help_heading = ACCESS, value_name = "FILE", env = "ROLLCAGE_TLS_KEY")]
    tls_key: Option<PathBuf>,
    /// Trust the roles that these authorities have signed [default: the system's]
    #[arg(long, global = true, help_heading = ACCESS, value_name = "FILE", env = "ROLLCAGE_TLS_CA")]
    tls_ca: Option<PathBuf>,
    /// The name to look for in other roles' certificates [default: the host in their address]
    #[arg(long, global = true, help_heading = ACCESS, value_name = "NAME", env = "ROLLCAGE_TLS_SERVER_NAME")]
    tls_server_name: Option<String>,
}

impl Credentials {
    pub(crate) fn load(&self) -> Result<Access> {
        let token = match (&self.token_file, std::env::var_os(TOKEN_VARIABLE)) {
            (Some(path), _) => {
                let shown = path.display().to_string();
                let text = rollcage_text::read(path)
                    .with_context(|| format!("cannot read {shown}, the --token-file"))?;
                Some(Token::new(&text, &shown)?)
            }
            (None, Some(text)) => Some(Token::new(&text.to_string_lossy(), TOKEN_VARIABLE)?),
            (None, None) => None,
        };
        anyhow::ensure!(
            self.tls_cert.is_some() == self.tls_key.is_some(),
            "--tls-cert and --tls-key go together; give both"
        );
        let tls = Tls::load(TlsFiles {
            identity: self.tls_cert.clone().zip(self.tls_key.clone()),
            ca: self.tls_ca.clone(),
            server_name: self.tls_server_name.clone(),
        })?;
        Ok(Access { token, allow_no_token: self.allow_no_token, tls })
    }
}
