//! The arguments that every command of both programs takes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use rollcage_telemetry::LogFormat;
use rollcage_transport::access::{Access, Tls, TlsFiles, Token};

/// It has no flag, since other users can read a command line.
const TOKEN_VARIABLE: &str = "ROLLCAGE_TOKEN";
const GUEST_TOKEN_VARIABLE: &str = "ROLLCAGE_GUEST_TOKEN";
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
    /// A second token, whose holders may only sample, judge and read [default: the value of ROLLCAGE_GUEST_TOKEN]
    #[arg(long, global = true, help_heading = ACCESS, value_name = "FILE", env = "ROLLCAGE_GUEST_TOKEN_FILE")]
    guest_token_file: Option<PathBuf>,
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

/// From the `file` that `flag` names, or else from `variable`.
fn read_token(file: Option<&Path>, flag: &str, variable: &str) -> Result<Option<Token>> {
    Ok(match (file, std::env::var_os(variable)) {
        (Some(path), _) => {
            let shown = path.display().to_string();
            let text = rollcage_text::read(path)
                .with_context(|| format!("cannot read {shown}, the {flag}"))?;
            Some(Token::new(&text, &shown)?)
        }
        (None, Some(text)) => Some(Token::new(&text.to_string_lossy(), variable)?),
        (None, None) => None,
    })
}

impl Credentials {
    pub(crate) fn load(&self) -> Result<Access> {
        let token = read_token(self.token_file.as_deref(), "--token-file", TOKEN_VARIABLE)?;
        let guest_token = read_token(
            self.guest_token_file.as_deref(),
            "--guest-token-file",
            GUEST_TOKEN_VARIABLE,
        )?;
        anyhow::ensure!(
            guest_token
                .as_ref()
                .is_none_or(|guest| token.as_ref().is_some_and(|full| !full.is_same_as(guest))),
            "a server's guest token needs a different full one beside it, in {TOKEN_VARIABLE}; to call as a guest, put the guest's token there"
        );
        anyhow::ensure!(
            self.tls_cert.is_some() == self.tls_key.is_some(),
            "--tls-cert and --tls-key go together; give both"
        );
        let tls = Tls::load(TlsFiles {
            identity: self.tls_cert.clone().zip(self.tls_key.clone()),
            ca: self.tls_ca.clone(),
            server_name: self.tls_server_name.clone(),
        })?;
        Ok(Access { token, guest_token, allow_no_token: self.allow_no_token, tls })
    }
}
