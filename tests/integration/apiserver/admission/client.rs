//! An HTTPS client that can behave badly: stop in the middle of a request, pipeline, or never read. The benchmarks use
//! this too.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use socket2::{Domain, Socket, Type};

use crate::harness::*;

const TIMEOUT: Duration = Duration::from_secs(60);
/// Small, so that a client that does not read soon makes the other end wait.
const RECEIVE_BUFFER_BYTES: usize = 64 << 10;

/// Where to connect, and with which certificates.
pub struct Endpoint {
    address: SocketAddr,
    name: &'static str,
    config: Arc<ClientConfig>,
}

impl Endpoint {
    /// A replica's port 8443, with the certificate by which kube-apiserver names users to it.
    pub fn replica(server: &Server) -> Self {
        let connection = read("/api/v1/namespaces/holdfast-system/configmaps/holdfast-connection");
        let address = format!("{}:8443", server.ip);
        Self::new(&address, "holdfast.holdfast-system.svc", &text(&connection["data"]["ca.crt"]), "front-proxy-client")
    }

    /// `certificate` names a pair of files in the lab's directory `pki`.
    pub fn new(address: &str, name: &'static str, ca: &str, certificate: &str) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca.as_bytes()).map(Result::unwrap));
        let file = |extension| lab_dir().join(format!("pki/{certificate}.{extension}"));
        let chain = vec![CertificateDer::from_pem_file(file("crt")).unwrap()];
        let key = PrivateKeyDer::from_pem_file(file("key")).unwrap();

        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
        let config = builder.with_root_certificates(roots).with_client_auth_cert(chain, key).unwrap();
        Self { address: address.parse().unwrap(), name, config: Arc::new(config) }
    }

    /// Opens a connection, and sends `bytes` on it.
    pub fn send(&self, bytes: impl AsRef<[u8]>) -> io::Result<Connection> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_recv_buffer_size(RECEIVE_BUFFER_BYTES)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        socket.set_tcp_nodelay(true)?;
        socket.connect(&self.address.into())?;

        let session = ClientConnection::new(self.config.clone(), self.name.try_into().unwrap()).unwrap();
        let mut stream = StreamOwned::new(session, TcpStream::from(socket));
        stream.write_all(bytes.as_ref())?;
        stream.flush()?;
        Ok(Connection(BufReader::new(stream)))
    }
}

pub struct Connection(pub BufReader<StreamOwned<ClientConnection, TcpStream>>);

impl Connection {
    /// Reads the status line and the headers of a response.
    pub fn read_head(&mut self) -> io::Result<String> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if self.0.read_line(&mut head)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(head)
    }

    /// Reads a response that has a `Content-Length`, and returns all of it.
    pub fn read_response(&mut self) -> io::Result<String> {
        let head = self.read_head()?;
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).expect(&head);
        let mut body = vec![0; length.parse().unwrap()];
        self.0.read_exact(&mut body)?;
        Ok(head + &String::from_utf8_lossy(&body))
    }
}

/// A request to a webhook, whose review has this JSON as both its old and its new object.
pub fn review_request(path: &str, object: &str) -> String {
    let request = format!(r#"{{"uid":"1","namespace":"default","object":{object},"oldObject":{object}}}"#);
    let body = format!(r#"{{"apiVersion":"admission.k8s.io/v1","request":{request}}}"#);
    format!(
        "POST {path} HTTP/1.1\r\nHost: h\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

/// An object with this many labels, at 17 bytes each.
pub fn labelled_object(labels: usize) -> String {
    let labels: Vec<_> = (0..labels).map(|number| format!(r#""l{number:07}":"val""#)).collect();
    format!(r#"{{"metadata":{{"name":"big","labels":{{{}}}}}}}"#, labels.join(","))
}

/// A GET as kube-apiserver proxies it, for an administrator of this name.
pub fn api_request(user: &str, path: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: h\r\nX-Remote-User: {user}\r\nX-Remote-Group: system:masters\r\n\r\n")
}

/// Creates a managed DaemonSet and `count` pods of it that no node runs, each with labels of about `label_bytes`.
pub fn create_unscheduled_pods(env: &TestEnv, count: usize, label_bytes: usize) {
    let manifest = DaemonSet::manifest(&[], json!({STRATEGY: "ota"}));
    let uid = &create(&env.path("/apis/apps/v1", "daemonsets"), &manifest)["metadata"]["uid"];
    let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "till", "uid": uid, "controller": true});

    let mut labels = json!({"app": "till", "controller-revision-hash": "1"});
    for number in 0..label_bytes / 130 {
        labels[format!("l{number:062}")] = "v".repeat(63).into();
    }
    let spec = json!({"schedulerName": "none", "containers": [{"name": "main", "image": "lab.local/box:1"}]});
    for number in 0..count {
        let metadata = json!({"name": format!("till-{number:03}"), "labels": labels, "ownerReferences": [owner]});
        create(&env.path("/api/v1", "pods"), &json!({"metadata": metadata, "spec": spec}));
    }
}
