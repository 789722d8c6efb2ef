//! TLS support, based on rustls. This file builds the rustls configuration from the `tls-*` settings, and `session.rs`
//! implements a connection.
//!
//! A connection keeps the configuration that it was created with, so a reload does not affect existing connections.

mod blocking;
mod ciphers;
mod files;
mod peer_names;
mod session;
#[cfg(test)]
mod tests;
mod tickets;

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::{NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};

pub(super) use blocking::BlockingStream;
use peer_names::{PeerNameClientVerifier, PeerNames};
pub(super) use session::TlsSession;

use crate::config::{Config, ConfigApplyError, TlsClientAuth, create_apply_error};

type Result<T> = std::result::Result<T, ConfigApplyError>;

/// The certificates, keys and algorithms for inbound and outbound connections. Cheap to clone.
#[derive(Clone)]
pub struct TlsContext {
    server_config: Arc<ServerConfig>,
    client_config: Arc<ClientConfig>,
    /// With `tls-cluster`, a variant that requires a client certificate, which is the only authentication on the
    /// cluster bus.
    cluster_context: Option<Arc<Self>>,
}

impl TlsContext {
    /// Loads the certificate and key files in `config`. Returns `None` if no setting enables TLS.
    pub fn load(config: &Config) -> Result<Option<Self>> {
        let peer_names = PeerNames::parse(&config.tls_expected_peer_name)?;
        let has_outbound_tls = config.tls_replication || config.tls_cluster;
        if config.tls_port == 0 && !has_outbound_tls {
            return Ok(None);
        }
        let (provider, versions) = ciphers::select_algorithms(config)?;
        let (provider, roots) = (Arc::new(provider), Arc::new(files::load_ca_certificates(config)?));
        if roots.is_empty() && (has_outbound_tls || config.tls_auth_clients != TlsClientAuth::No) {
            let reason = "this or tls-ca-cert-dir is needed for tls-auth-clients, tls-replication and tls-cluster";
            return Err(create_apply_error("tls-ca-cert-file", reason));
        }
        let cert_setting = ("tls-cert-file", &config.tls_cert_file);
        let server_identity = files::load_identity(&provider, cert_setting, ("tls-key-file", &config.tls_key_file))?;
        let client_identity = match (&config.tls_client_cert_file, &config.tls_client_key_file) {
            (None, None) => Arc::clone(&server_identity),
            (chain, key) => {
                files::load_identity(&provider, ("tls-client-cert-file", chain), ("tls-client-key-file", key))?
            }
        };
        let to_protocols_error = |error| create_apply_error("tls-protocols", error);

        let build_server_config = |verifier, issues_tickets: bool| -> Result<_> {
            let mut server = ServerConfig::builder_with_provider(Arc::clone(&provider))
                .with_protocol_versions(&versions)
                .map_err(to_protocols_error)?
                .with_client_cert_verifier(verifier)
                .with_cert_resolver(server_identity.clone());
            server.ignore_client_order = config.tls_prefer_server_ciphers;
            server.session_storage = Arc::new(NoServerSessionStorage {});
            server.send_tls13_tickets = usize::from(issues_tickets);
            if issues_tickets {
                server.ticketer = tickets::create_ticketer(config.tls_session_cache_timeout)?;
            }
            Ok(Arc::new(server))
        };
        let server = build_server_config(
            build_client_verifier(config.tls_auth_clients, &roots, &provider)?,
            config.tls_session_caching,
        )?;
        let build_bus_config = || {
            let chain_verifier = build_client_verifier(TlsClientAuth::Yes, &roots, &provider)?;
            build_server_config(
                Arc::new(PeerNameClientVerifier { chain_verifier, peer_names: peer_names.clone() }),
                false,
            )
        };
        let bus_config = config.tls_cluster.then(build_bus_config).transpose()?;

        let verifier = ChainVerifier { roots, peer_names, algorithms: provider.signature_verification_algorithms };
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)
            .map_err(to_protocols_error)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_client_cert_resolver(client_identity);
        client.resumption = Resumption::disabled();
        let client = Arc::new(client);
        let cluster = bus_config.map(|server| {
            Arc::new(Self { server_config: server, client_config: Arc::clone(&client), cluster_context: None })
        });
        Ok(Some(Self { server_config: server, client_config: client, cluster_context: cluster }))
    }

    /// Returns the context for connections between cluster nodes, if `tls-cluster` is enabled.
    pub fn for_cluster(&self) -> Option<&Self> {
        self.cluster_context.as_deref()
    }
}

/// Returns a placeholder server name for outbound connections. It is neither sent nor verified.
fn get_placeholder_server_name() -> ServerName<'static> {
    std::net::IpAddr::from([0; 4]).into()
}

fn build_client_verifier(
    auth_mode: TlsClientAuth,
    roots: &Arc<RootCertStore>,
    provider: &Arc<CryptoProvider>,
) -> Result<Arc<dyn rustls::server::danger::ClientCertVerifier>> {
    // Send no CA name hints: a system's CA list would not fit in a handshake, and Redis sends none either.
    let builder = WebPkiClientVerifier::builder_with_provider(Arc::clone(roots), Arc::clone(provider));
    let builder = match auth_mode {
        TlsClientAuth::No => return Ok(WebPkiClientVerifier::no_client_auth()),
        TlsClientAuth::Yes => builder.clear_root_hint_subjects(),
        TlsClientAuth::Optional => builder.clear_root_hint_subjects().allow_unauthenticated(),
    };
    builder.build().map_err(|error| create_apply_error("tls-ca-cert-file", error))
}

/// Accepts any server certificate signed by a configured CA, as Redis does, because servers identify each other by
/// address. Only `tls-expected-peer-name` restricts the certificate's name.
#[derive(Debug)]
struct ChainVerifier {
    roots: Arc<RootCertStore>,
    peer_names: PeerNames,
    algorithms: WebPkiSupportedAlgorithms,
}

type VerifyResult<T> = std::result::Result<T, rustls::Error>;

impl ServerCertVerifier for ChainVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> VerifyResult<ServerCertVerified> {
        self.peer_names.verify_certificate(certificate)?;
        let certificate = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(&certificate, &self.roots, intermediates, now, self.algorithms.all)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> VerifyResult<HandshakeSignatureValid> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> VerifyResult<HandshakeSignatureValid> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
