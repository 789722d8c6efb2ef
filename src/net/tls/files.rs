//! Loads certificates and keys from PEM files. Each error names the setting and the cause.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memchr::memmem;
use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::{Result, create_apply_error};
use crate::config::Config;

const MAX_FILE_BYTES: u64 = 4 << 20;

/// A setting's name and value.
type PathSetting<'a> = (&'static str, &'a Option<PathBuf>);

fn read_pem_file(setting: &'static str, path: &Path) -> Result<Vec<u8>> {
    let to_read_error = |error| create_apply_error(setting, format!("cannot read {path:?}: {error}"));
    let metadata = fs::metadata(path).map_err(to_read_error)?;
    // Reading a pipe or a device could block the main thread indefinitely.
    if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
        return Err(create_apply_error(
            setting,
            format!("{path:?} is not a regular file of at most {} MB", MAX_FILE_BYTES >> 20),
        ));
    }
    let text = fs::read(path).map_err(to_read_error)?;
    Ok(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).to_vec())
}

fn load_certificates(setting: &'static str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(&read_pem_file(setting, path)?).collect::<std::result::Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(create_apply_error(setting, format!("{path:?} contains no PEM certificate, or an invalid one"))),
    }
}

fn require_path<'a>((setting, path): PathSetting<'a>) -> Result<&'a Path> {
    path.as_deref().ok_or_else(|| create_apply_error(setting, "a value is required"))
}

/// Loads a certificate chain and its private key.
pub fn load_identity(
    provider: &CryptoProvider,
    chain_setting: PathSetting,
    key_setting: PathSetting,
) -> Result<Arc<SingleCertAndKey>> {
    let (certificates, path) =
        (load_certificates(chain_setting.0, require_path(chain_setting)?)?, require_path(key_setting)?);
    let (text, build_key_error) = (read_pem_file(key_setting.0, path)?, |reason: &str| {
        create_apply_error(key_setting.0, format!("{path:?} {reason}"))
    });
    if memmem::find(&text, b"ENCRYPTED PRIVATE KEY").or(memmem::find(&text, b"4,ENCRYPTED")).is_some() {
        return Err(build_key_error("is encrypted, which is not supported; decrypt it with `openssl pkey`"));
    }
    let der = PrivateKeyDer::from_pem_slice(&text).map_err(|_| build_key_error("contains no PEM private key"))?;
    let to_unsupported_error =
        |_| build_key_error("is not an RSA key of 2048 to 4096 bits, nor a P-256, P-384 or Ed25519 key");
    let signer = provider.key_provider.load_private_key(der).map_err(to_unsupported_error)?;
    // rustls's own check rejects X.509 version 1 certificates, which clients accept.
    if signer.public_key().is_some_and(|public_key| memmem::find(&certificates[0], &public_key).is_none()) {
        return Err(build_key_error(&format!("does not match the first certificate in {}", chain_setting.0)));
    }
    Ok(Arc::new(CertifiedKey::new(certificates, signer).into()))
}

/// Loads the CA certificates used to verify the peer's certificate.
pub fn load_ca_certificates(config: &Config) -> Result<RootCertStore> {
    let mut files = Vec::from_iter(config.tls_ca_cert_file.clone().map(|path| ("tls-ca-cert-file", path)));
    if let Some(directory) = &config.tls_ca_cert_dir {
        let to_read_error =
            |error| create_apply_error("tls-ca-cert-dir", format!("cannot read {directory:?}: {error}"));
        for entry in fs::read_dir(directory).map_err(to_read_error)? {
            files.extend(
                Some(entry.map_err(to_read_error)?.path())
                    .filter(|it| has_hashed_name(it))
                    .map(|it| ("tls-ca-cert-dir", it)),
            );
        }
    }
    let mut roots = RootCertStore::empty();
    for (setting, path) in files {
        for certificate in load_certificates(setting, &path)? {
            roots.add(certificate).map_err(|error| create_apply_error(setting, format!("{path:?}: {error}")))?;
        }
    }
    Ok(roots)
}

/// Returns true if the file name has the `openssl rehash` format, such as `1a2b3c4d.0`. Redis trusts no other file in
/// the directory.
fn has_hashed_name(path: &Path) -> bool {
    let parts = path.file_name().and_then(|name| name.to_str()?.split_once('.'));
    parts.is_some_and(|(hash, suffix)| {
        hash.len() == 8 && u32::from_str_radix(hash, 16).is_ok() && suffix.parse::<u32>().is_ok()
    })
}
