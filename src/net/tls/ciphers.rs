//! Selects the TLS versions and cipher suites to offer. The settings use OpenSSL's syntax.
//!
//! rustls supports only TLS 1.2 and 1.3, and only suites with forward secrecy and authenticated encryption. A setting
//! selects a subset of those. Unsupported entries are logged, and a setting that selects nothing is rejected.

use rustls::crypto::ring::{self, cipher_suite::*};
use rustls::crypto::{CryptoProvider, SupportedKxGroup};
use rustls::version::{TLS12, TLS13};
use rustls::{SupportedCipherSuite, SupportedProtocolVersion};

use super::{Result, create_apply_error};
use crate::config::Config;

/// A suite and the space-separated OpenSSL keywords that match it, starting with its name.
type NamedSuite = (SupportedCipherSuite, &'static str);

/// The OpenSSL keywords that match every supported TLS 1.2 suite.
const ALL_SUITES_KEYWORDS: &str = "DEFAULT ALL HIGH TLSv1.2 ECDHE EECDH kECDHE kEECDH ECDH";

fn get_tls12_suites() -> [NamedSuite; 6] {
    [
        (TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384, "ECDHE-ECDSA-AES256-GCM-SHA384 aECDSA ECDSA AES AESGCM AES256 FIPS"),
        (TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384, "ECDHE-RSA-AES256-GCM-SHA384 aRSA AES AESGCM AES256 FIPS"),
        (TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256, "ECDHE-ECDSA-CHACHA20-POLY1305 aECDSA ECDSA CHACHA20"),
        (TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256, "ECDHE-RSA-CHACHA20-POLY1305 aRSA CHACHA20"),
        (TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, "ECDHE-ECDSA-AES128-GCM-SHA256 aECDSA ECDSA AES AESGCM AES128 FIPS"),
        (TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256, "ECDHE-RSA-AES128-GCM-SHA256 aRSA AES AESGCM AES128 FIPS"),
    ]
}

fn get_tls13_suites() -> [NamedSuite; 3] {
    [
        (TLS13_AES_256_GCM_SHA384, "TLS_AES_256_GCM_SHA384"),
        (TLS13_CHACHA20_POLY1305_SHA256, "TLS_CHACHA20_POLY1305_SHA256"),
        (TLS13_AES_128_GCM_SHA256, "TLS_AES_128_GCM_SHA256"),
    ]
}

/// Returns the algorithms and protocol versions that `config` allows.
pub fn select_algorithms(config: &Config) -> Result<(CryptoProvider, Vec<&'static SupportedProtocolVersion>)> {
    let (versions, mut cipher_suites) = (parse_protocol_versions(&config.tls_protocols)?, Vec::new());
    if versions.contains(&&TLS13) {
        cipher_suites.extend(select_suites("tls-ciphersuites", &config.tls_ciphersuites, &get_tls13_suites())?);
    }
    if versions.contains(&&TLS12) {
        cipher_suites.extend(select_suites("tls-ciphers", &config.tls_ciphers, &get_tls12_suites())?);
    }
    let kx_groups = select_groups(&config.tls_groups)?;
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, as the manual says")]
    let provider = CryptoProvider { cipher_suites, kx_groups, ..ring::default_provider() };
    Ok((provider, versions))
}

fn parse_protocol_versions(text: &str) -> Result<Vec<&'static SupportedProtocolVersion>> {
    let mut versions = if text.trim().is_empty() { vec![&TLS13, &TLS12] } else { Vec::new() };
    for version_name in text.split_whitespace() {
        match version_name.to_ascii_lowercase().as_str() {
            "tlsv1.3" => versions.push(&TLS13),
            "tlsv1.2" => versions.push(&TLS12),
            "tlsv1" | "tlsv1.1" => tracing::warn!("tls-protocols: ignoring unsupported protocol {version_name}"),
            _ => return Err(create_apply_error("tls-protocols", format!("unknown TLS version {version_name:?}"))),
        }
    }
    if versions.is_empty() {
        Err(create_apply_error("tls-protocols", "must include TLSv1.2 or TLSv1.3"))
    } else {
        Ok(versions)
    }
}

/// Parses an OpenSSL list of key exchange groups, in which `-` removes a group and `?` marks a group as optional.
fn select_groups(list: &str) -> Result<Vec<&'static dyn SupportedKxGroup>> {
    let supported_groups = [
        (ring::kx_group::X25519, "default x25519"),
        (ring::kx_group::SECP256R1, "default p-256 prime256v1 secp256r1"),
        (ring::kx_group::SECP384R1, "default p-384 secp384r1"),
    ];
    let mut selected_groups = Vec::<&dyn SupportedKxGroup>::new();
    for term in if list.is_empty() { "DEFAULT" } else { list }.split([':', '/']) {
        let name = term.trim_start_matches(['*', '?', '-']).to_ascii_lowercase();
        let matching_groups =
            supported_groups.iter().filter(|(_, names)| names.split(' ').any(|group_name| group_name == name));
        if matching_groups.clone().count() == 0 && !term.contains('?') && !term.starts_with('-') {
            tracing::warn!("tls-groups: ignoring unsupported group {term:?}");
        }
        for &(group, _) in matching_groups {
            if term.starts_with('-') {
                selected_groups.retain(|other| other.name() != group.name());
            } else if selected_groups.iter().all(|other| other.name() != group.name()) {
                selected_groups.push(group);
            }
        }
    }
    if selected_groups.is_empty() {
        Err(create_apply_error("tls-groups", "must include X25519, P-256 or P-384"))
    } else {
        Ok(selected_groups)
    }
}

/// Evaluates `list` like `openssl ciphers`: `A+B` is the intersection of two keywords; a leading `-` removes suites,
/// `!` removes them permanently, and `+` moves them to the end.
fn select_suites(
    setting: &'static str,
    list: &str,
    supported_suites: &[NamedSuite],
) -> Result<Vec<SupportedCipherSuite>> {
    let list = if list.is_empty() { "ALL" } else { list };
    let (mut available_suites, mut selected_suites) = (supported_suites.to_vec(), Vec::<NamedSuite>::new());
    for term in list.split([':', ',', ';', ' ']).filter(|term| !term.is_empty()) {
        let keywords = term.trim_start_matches(['!', '-', '+']).split('+');
        let matches_term = |(_, suite_keywords): &NamedSuite| {
            keywords.clone().all(|keyword| {
                suite_keywords
                    .split(' ')
                    .chain(ALL_SUITES_KEYWORDS.split(' '))
                    .any(|suite_keyword| suite_keyword == keyword)
            })
        };
        match term.as_bytes()[0] {
            _ if term == "@STRENGTH" => selected_suites.sort_by_key(|(_, keywords)| keywords.contains("AES128")),
            _ if term.contains('@') => return Err(create_apply_error(setting, format!("{term:?} is not supported"))),
            b'+' => selected_suites.sort_by_key(matches_term),
            operator @ (b'-' | b'!') => {
                selected_suites.retain(|suite| !matches_term(suite));
                available_suites.retain(|suite| operator == b'-' || !matches_term(suite));
            }
            _ if !supported_suites.iter().any(matches_term) => {
                tracing::warn!("{setting}: ignoring unsupported cipher {term:?}")
            }
            _ => selected_suites.extend(Vec::from_iter(
                available_suites.iter().filter(|it| matches_term(it) && !selected_suites.contains(it)),
            )),
        }
    }
    if selected_suites.is_empty() {
        let names =
            Vec::from_iter(supported_suites.iter().filter_map(|(_, keywords)| keywords.split(' ').next())).join(", ");
        return Err(create_apply_error(setting, format!("must include one of {names}")));
    }
    Ok(selected_suites.into_iter().map(|(suite, _)| suite).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the indexes in `get_tls12_suites` of the suites that `list` selects.
    fn get_selected_indexes(list: &str) -> Option<Vec<usize>> {
        let supported_suites = get_tls12_suites();
        let to_index =
            |suite| supported_suites.iter().position(|(supported_suite, _)| *supported_suite == suite).unwrap();
        select_suites("tls-ciphers", list, &supported_suites)
            .ok()
            .map(|suites| suites.into_iter().map(to_index).collect())
    }

    #[test]
    fn groups_are_selected_by_their_openssl_names() {
        use rustls::NamedGroup::{X25519, secp256r1, secp384r1};
        let get_names = |list| select_groups(list).ok().map(|groups| Vec::from_iter(groups.iter().map(|it| it.name())));
        assert_eq!(get_names(""), Some(vec![X25519, secp256r1, secp384r1]));
        assert_eq!(get_names("*X25519MLKEM768:P-384/prime256v1:secp384r1"), Some(vec![secp384r1, secp256r1]));
        assert_eq!(get_names("DEFAULT:-P-256"), Some(vec![X25519, secp384r1]));
        assert_eq!(get_names("secp521r1"), None);
    }

    #[test]
    fn cipher_list_is_parsed_like_openssl() {
        for (list, expected_indexes) in [
            ("", &[0, 1, 2, 3, 4, 5][..]),
            ("DEFAULT:!MEDIUM:!RSA:!SHA256", &[0, 1, 2, 3, 4, 5]),
            ("ECDHE-RSA-AES128-GCM-SHA256:AES128-SHA:EECDH+CHACHA20", &[5, 2, 3]),
            ("HIGH:!aRSA:aRSA:-AES256:AES256", &[2, 4, 0]),
            ("AESGCM:+AES256", &[4, 5, 0, 1]),
            ("AES128 AES256 @STRENGTH", &[0, 1, 4, 5]),
        ] {
            assert_eq!(get_selected_indexes(list).unwrap(), expected_indexes, "{list}");
        }
        for list in ["AES128-SHA256", "ALL:!ECDHE", "DEFAULT:@SECLEVEL=3", "!", ":"] {
            assert_eq!(get_selected_indexes(list), None, "{list}");
        }
    }
}
