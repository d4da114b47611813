//! Where an endpoint's requests go.

use url::Url;

fn api_version(url: &Url) -> Option<String> {
    url.query_pairs().find(|(name, _)| name == "api-version").map(|(_, value)| value.into())
}

/// Azure takes its key in a header of its own.
pub(super) fn is_azure(url: &Url) -> bool {
    api_version(url).is_some()
        || url.path().contains("/openai/deployments/")
        || url.domain().is_some_and(|domain| domain.ends_with(".azure.com"))
}

/// The address of `/chat/completions` under `base`, whose query is kept.
pub(super) fn completions(mut base: Url, model: &str) -> Url {
    let path = base.path().trim_end_matches('/').trim_end_matches("/chat/completions");
    let is_azure_resource = is_azure(&base) && matches!(path, "" | "/openai");
    // Azure's dated versions have an address for each deployment.
    let is_dated = api_version(&base).is_some_and(|version| version.starts_with("20"));
    let path = match (is_azure_resource, is_dated) {
        (true, true) => format!("/openai/deployments/{model}"),
        (true, false) => "/openai/v1".into(),
        (false, _) => path.to_owned(),
    };
    base.set_path(&format!("{path}/chat/completions"));
    base
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_route_is_added_to_the_path_and_the_query_is_kept() {
        let dated = "/openai/deployments/m/chat/completions?api-version=2024-10-21";
        for (rest, expected) in [
            ("", "/openai/v1/chat/completions"),
            ("/openai/v1/", "/openai/v1/chat/completions"),
            ("/?api-version=2024-10-21", dated),
            ("/openai/deployments/m?api-version=2024-10-21", dated),
            (dated, dated),
        ] {
            let at = |rest| Url::parse(&format!("https://r.openai.azure.com{rest}")).unwrap();
            assert_eq!(completions(at(rest), "m"), at(expected));
        }
        let other = Url::parse("https://judge.example/openai/v1").unwrap();
        assert!(!is_azure(&other));
        assert_eq!(completions(other, "m").path(), "/openai/v1/chat/completions");
    }
}
