//! Who may call, and whom to trust. It is set once for the whole process, before any port is bound
//! or any connection made. Until then there is no token and no TLS.

use std::sync::OnceLock;

use axum::http::HeaderValue;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use subtle::ConstantTimeEq;

pub use crate::tls::{Tls, TlsFiles};

static ACCESS: OnceLock<Access> = OnceLock::new();

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct AccessError(pub(crate) String);

#[derive(Default)]
pub struct Access {
    /// Asked of every caller, and sent to every peer.
    pub token: Option<Token>,
    /// Lets a caller sample, judge and read, and change nothing.
    pub guest_token: Option<Token>,
    /// Whether ports may be open to all, on this machine and beyond it.
    pub allow_no_token: bool,
    pub tls: Tls,
}

impl Access {
    /// Panics if the settings have been read already, since something would then be unguarded.
    pub fn install(self) {
        assert!(ACCESS.set(self).is_ok(), "access is set once, before it is used");
    }

    pub(crate) fn get() -> &'static Self {
        ACCESS.get_or_init(Self::default)
    }
}

pub fn has_token() -> bool {
    Access::get().token.is_some()
}

/// It has no `Debug` and no `Display`, so that it cannot be logged.
pub struct Token(String);

impl Token {
    /// `source` names where `text` came from.
    pub fn new(text: &str, source: &str) -> Result<Self, AccessError> {
        let text = text.trim();
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(AccessError(format!(
                "{source} must hold one word of printable ASCII; make a token with `openssl rand -hex 32`"
            )));
        }
        Ok(Self(text.into()))
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.0 == other.0
    }

    pub(crate) fn bearer(&self) -> String {
        format!("Bearer {}", self.0)
    }

    /// As a bearer token, as Basic auth's password, or as its user with no password.
    pub(crate) fn is_in(&self, authorization: &HeaderValue) -> bool {
        let matches = |given: &[u8]| bool::from(given.ct_eq(self.0.as_bytes()));
        let Some((scheme, rest)) = authorization.to_str().ok().and_then(|all| all.split_once(' '))
        else {
            return false;
        };
        match &scheme.to_ascii_lowercase()[..] {
            "bearer" => matches(rest.trim().as_bytes()),
            "basic" => BASE64_STANDARD.decode(rest.trim()).is_ok_and(|pair| {
                let password = pair.splitn(2, |&byte| byte == b':').nth(1);
                password.into_iter().chain(pair.strip_suffix(b":")).any(matches)
            }),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_token_is_accepted_in_each_of_its_forms() {
        let token = Token::new("se:cret\r\n\r\n", "a file").unwrap();
        let accepts = |header: &str| token.is_in(&header.parse().unwrap());
        let basic = |pair| format!("Basic {}", BASE64_STANDARD.encode(pair));
        for right in ["Bearer se:cret", "bearer  se:cret", &basic("me:se:cret"), &basic("se:cret:")]
        {
            assert!(accepts(right), "{right}");
        }
        for wrong in ["", "se:cret", "Bearer ", "Bearer se:cre", "Bearer se:crets", "Basic se:cret"]
        {
            assert!(!accepts(wrong), "{wrong}");
        }
        assert!([":", "", "me:", "me:cret", "se:cret"].iter().all(|pair| !accepts(&basic(pair))));
        for unusable in ["", " \n", "two words", "sécret"] {
            assert!(Token::new(unusable, "a file").is_err());
        }
    }
}
