//! Implements `tls-expected-peer-name`: another server's certificate must contain one of the listed DNS names.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, DnsName, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, SignatureScheme};
use webpki::EndEntityCert;

use super::{Result, VerifyResult, create_apply_error};

#[derive(Clone, Debug)]
enum ExpectedName {
    /// Matches this name, or a wildcard name in the certificate that covers it.
    Host(ServerName<'static>),
    /// Matches any name with this suffix, which is in lower case and starts with a dot.
    Subdomain(String),
}

/// The accepted names. If the list is empty, any name is accepted.
#[derive(Clone, Debug)]
pub struct PeerNames(Vec<ExpectedName>);

impl PeerNames {
    pub fn parse(text: &str) -> Result<Self> {
        let parse_name = |name_text: &str| match name_text.strip_prefix('.') {
            Some(parent_domain) => {
                DnsName::try_from(parent_domain).map(|_| ExpectedName::Subdomain(name_text.to_ascii_lowercase()))
            }
            None => DnsName::try_from(name_text).map(|name| ExpectedName::Host(ServerName::DnsName(name.to_owned()))),
        };
        match text
            .split(' ')
            .filter(|name_text| !name_text.is_empty())
            .map(parse_name)
            .collect::<std::result::Result<Vec<_>, _>>()
        {
            Ok(names) if names.is_empty() == text.is_empty() => Ok(Self(names)),
            _ => Err(create_apply_error("tls-expected-peer-name", "expected a space-separated list of DNS names")),
        }
    }

    /// Fails unless a subject alternative name of `certificate` is accepted.
    pub fn verify_certificate(&self, certificate: &CertificateDer) -> VerifyResult<()> {
        let certificate = EndEntityCert::try_from(certificate).map_err(|_| CertificateError::BadEncoding)?;
        let matches_certificate = |expected_name: &ExpectedName| match expected_name {
            ExpectedName::Host(name) => certificate.verify_is_valid_for_subject_name(name).is_ok(),
            ExpectedName::Subdomain(suffix) => {
                certificate.valid_dns_names().any(|name| name.to_ascii_lowercase().ends_with(suffix))
            }
        };
        match self.0.is_empty() || self.0.iter().any(matches_certificate) {
            true => Ok(()),
            false => Err(CertificateError::NotValidForName.into()),
        }
    }
}

/// Verifies a client certificate with `chain_verifier`, and then against `peer_names`.
#[derive(Debug)]
pub struct PeerNameClientVerifier {
    pub chain_verifier: Arc<dyn ClientCertVerifier>,
    pub peer_names: PeerNames,
}

impl ClientCertVerifier for PeerNameClientVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.chain_verifier.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> VerifyResult<ClientCertVerified> {
        let verified = self.chain_verifier.verify_client_cert(certificate, intermediates, now)?;
        self.peer_names.verify_certificate(certificate).map(|()| verified)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> VerifyResult<HandshakeSignatureValid> {
        self.chain_verifier.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> VerifyResult<HandshakeSignatureValid> {
        self.chain_verifier.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chain_verifier.supported_verify_schemes()
    }
}
