//! An HTTPS server in the test process, with a certificate from the lab's CA.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::sockets::accept_all;
use super::{Value, lab_dir};

/// Answers each request's JSON body, which is null if there is none, with JSON. Returns the server's URL.
pub fn serve_json(respond: fn(Value) -> Value) -> String {
    let pki = lab_dir().join("pki");
    let certificate = CertificateDer::from_pem_file(pki.join("apiserver.crt")).unwrap();
    let key = PrivateKeyDer::from_pem_file(pki.join("apiserver.key")).unwrap();
    let builder = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key);
    let config = Arc::new(config.unwrap());

    let address = accept_all(TcpListener::bind("10.77.0.1:0").unwrap(), move |tcp| {
        let connection = rustls::ServerConnection::new(config.clone()).unwrap();
        let mut stream = BufReader::new(rustls::StreamOwned::new(connection, tcp));

        let head = stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let length = head.filter_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok()).last();
        let mut body = vec![0; length.unwrap_or(0)];
        stream.read_exact(&mut body)?;

        let request = if body.is_empty() { Value::Null } else { serde_json::from_slice(&body).unwrap() };
        let response = respond(request).to_string();
        let headers =
            format!("Content-Type: application/json\r\nContent-Length: {}\r\nConnection: close", response.len());
        write!(stream.get_mut(), "HTTP/1.1 200 OK\r\n{headers}\r\n\r\n{response}")?;
        stream.get_mut().flush()
    });
    format!("https://{address}")
}
