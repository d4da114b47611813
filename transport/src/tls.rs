//! Certificates: the one that this process shows, and those that it accepts.

use std::fmt::Display;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    CertificateError, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
};
use tokio_rustls::TlsAcceptor;
use tonic::transport::{ClientTlsConfig, Endpoint, Identity, ServerTlsConfig};

use crate::access::AccessError;

pub(crate) const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);

/// All in PEM.
pub struct TlsFiles {
    /// A certificate chain and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// The authorities to trust, in place of the system's.
    pub ca: Option<PathBuf>,
    /// The name to look for in every peer's certificate, in place of the host in its address.
    pub server_name: Option<String>,
}

#[derive(Default)]
pub struct Tls {
    pub(crate) grpc: Option<ServerTlsConfig>,
    pub(crate) http: Option<TlsAcceptor>,
    verifier: Option<Arc<Verifier>>,
    server_name: Option<String>,
}

fn unusable(flag: &str, path: &Path, why: impl Display) -> AccessError {
    AccessError(format!("cannot use {} as --{flag}: {why}", path.display()))
}

fn read(flag: &str, path: &Path) -> Result<Vec<u8>, AccessError> {
    rollcage_text::read(path).map(String::into_bytes).map_err(|error| unusable(flag, path, error))
}

fn certificates(
    flag: &str,
    path: &Path,
    pem: &[u8],
) -> Result<Vec<CertificateDer<'static>>, AccessError> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    all.filter(|all| !all.is_empty())
        .ok_or_else(|| unusable(flag, path, "it must hold certificates in PEM"))
}

impl Tls {
    pub fn load(files: TlsFiles) -> Result<Self, AccessError> {
        if let Some(name) =
            files.server_name.as_deref().filter(|&n| ServerName::try_from(n).is_err())
        {
            return Err(AccessError(format!(
                "--tls-server-name must be a host's name, not `{name}`"
            )));
        }
        let provider = Arc::new(aws_lc_rs::default_provider());
        let mut verifier =
            Verifier { known: Vec::new(), authorities: None, provider: provider.clone() };
        let mut tls = Self { server_name: files.server_name, ..Self::default() };
        if let Some((cert, key)) = &files.identity {
            let (cert_pem, key_pem) = (read("tls-cert", cert)?, read("tls-key", key)?);
            let chain = certificates("tls-cert", cert, &cert_pem)?;
            verifier.known.push(chain[0].clone());
            let secret = PrivateKeyDer::from_pem_slice(&key_pem).map_err(|_| {
                unusable("tls-key", key, "it must hold a private key in PEM, with no passphrase")
            })?;
            let config = ServerConfig::builder_with_provider(provider.clone())
                .with_safe_default_protocol_versions()
                .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret))
                .map_err(|error| {
                    unusable("tls-key", key, format!("it must be the key of --tls-cert ({error})"))
                })?;
            tls.http = Some(Arc::new(config).into());
            let identity = Identity::from_pem(cert_pem, key_pem);
            tls.grpc = Some(ServerTlsConfig::new().identity(identity).timeout(HANDSHAKE_DEADLINE));
        }
        if let Some(ca) = &files.ca {
            let (all, mut roots) =
                (certificates("tls-ca", ca, &read("tls-ca", ca)?)?, RootCertStore::empty());
            roots.add_parsable_certificates(all.clone());
            let authorities =
                WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build();
            verifier.authorities =
                Some(authorities.map_err(|error| unusable("tls-ca", ca, error))?);
            verifier.known.extend(all);
        }
        tls.verifier = (!verifier.known.is_empty()).then(|| Arc::new(verifier));
        Ok(tls)
    }

    /// For an address that does not say.
    pub(crate) fn scheme_of_peers(&self) -> &'static str {
        if self.verifier.is_some() || self.server_name.is_some() { "https" } else { "http" }
    }

    pub(crate) fn secure(&self, endpoint: Endpoint) -> Result<Endpoint, tonic::transport::Error> {
        let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
        let is_local = host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified());
        let config = ClientTlsConfig::new()
            .domain_name(self.server_name.as_deref().unwrap_or(host))
            .timeout(HANDSHAKE_DEADLINE);
        match self.verifier.clone().filter(|verifier| verifier.authorities.is_some() || is_local) {
            Some(verifier) => endpoint.tls_config_with_verifier(config, verifier),
            None => endpoint.tls_config(config.with_native_roots()),
        }
    }
}

/// Accepts what `authorities` have signed, and the `known` certificates themselves under any name:
/// the roles of one process reach each other at addresses that no certificate names. The handshake
/// proves either way that the peer holds the certificate's key.
#[derive(Debug)]
struct Verifier {
    known: Vec<CertificateDer<'static>>,
    authorities: Option<Arc<WebPkiServerVerifier>>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.known.iter().any(|known| known.as_ref() == shown.as_ref()) {
            return Ok(ServerCertVerified::assertion());
        }
        let authorities = self.authorities.as_ref().ok_or(CertificateError::UnknownIssuer)?;
        authorities.verify_server_cert(shown, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        verify_tls12_signature(message, certificate, signed, algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        verify_tls13_signature(message, certificate, signed, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
