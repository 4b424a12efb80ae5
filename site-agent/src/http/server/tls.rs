//! The certificate of the API over TCP: the owner's, or one that the site makes and keeps.

use std::collections::BTreeSet;
use std::error::Error;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pem::{EncodeConfig, LineEnding, Pem};
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use ring::digest::{SHA256, digest};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use crate::agent::Agent;

type Cause = Box<dyn Error + Send + Sync>;

/// The certificate that the API shows, and the acceptor that serves TLS with it.
pub struct ServerCertificate {
    pub acceptor: TlsAcceptor,
    certificate: CertificateDer<'static>,
}

/// Why the owner's certificate, or the self-signed one, cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error(
        "cannot serve TLS with {0} and {1}: {2}: give a certificate chain and its private key, both in PEM"
    )]
    Configured(PathBuf, PathBuf, Cause),
    #[error("cannot serve TLS with {0}: {1}: delete it and free some space, and the agent makes a new one")]
    SelfSigned(PathBuf, Cause),
}

impl ServerCertificate {
    /// The certificate for a listener. There is none only on loopback, where a token never leaves the machine.
    pub fn for_address(agent: &Agent, host: &str, ip: IpAddr) -> Result<Option<Self>, TlsError> {
        if let Some(files) = &agent.settings.tls {
            let failed = |cause| TlsError::Configured(files.certificate.clone(), files.key.clone(), cause);
            return Self::read(&files.certificate, &files.key).map(Some).map_err(failed);
        } else if ip.to_canonical().is_loopback() {
            return Ok(None);
        }
        let path = agent.dir.root().join("http.pem");
        let made = if path.exists() { Ok(()) } else { make(agent, host, &path) };
        made.and_then(|()| Self::read(&path, &path))
            .map(Some)
            .map_err(|cause| TlsError::SelfSigned(path, cause))
    }

    pub fn pem(&self) -> String {
        let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
        pem::encode_config(&Pem::new("CERTIFICATE", self.certificate.to_vec()), config)
    }

    pub fn fingerprint(&self) -> String {
        let hash = digest(&SHA256, &self.certificate);
        hash.as_ref().iter().map(|byte| format!("{byte:02X}")).collect::<Vec<_>>().join(":")
    }

    fn read(chain: &Path, key: &Path) -> Result<Self, Cause> {
        let chain = CertificateDer::pem_file_iter(chain)?.collect::<Result<Vec<_>, _>>()?;
        let certificate = chain.first().ok_or("there is no certificate in it")?.clone();
        let config = ServerConfig::builder_with_provider(crate::net::tls::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?;
        Ok(Self { acceptor: Arc::new(config).into(), certificate })
    }
}

/// Signs its own certificate for every name by which the site may be reached. Browsers do not take Ed25519, so the
/// site's key will not do.
fn make(agent: &Agent, host: &str, path: &Path) -> Result<(), Cause> {
    let advertised = agent.settings.advertise.iter().filter_map(|address| Some(address.rsplit_once(':')?.0));
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let given = advertised.chain([host, &machine, "localhost", "127.0.0.1", "::1"]);
    let mut names: BTreeSet<_> = given.map(|name| name.trim_matches(['[', ']']).to_owned()).collect();
    names.extend(
        if_addrs::get_if_addrs().unwrap_or_default().iter().map(|interface| interface.ip().to_string()),
    );
    names.retain(|name| !name.is_empty() && name.is_ascii());

    let mut params = CertificateParams::new(Vec::from_iter(names))?;
    params.distinguished_name.push(DnType::CommonName, format!("gridlb {}", agent.core.id));
    params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
    let key = KeyPair::generate()?;
    Ok(files::write_atomically(path, (params.self_signed(&key)?.pem() + &key.serialize_pem()).as_bytes())?)
}
