//! Calls kube-apiserver as a kubelet or as the servers. kubectl would first read what these callers may not.

use super::{Reply, SERVER_ACCOUNT, Value, sh};

pub struct Caller {
    curl_flags: String,
    query: &'static str,
}

impl Caller {
    /// Uses the certificate `$PKI/NODE.crt`.
    pub fn kubelet(node: impl std::fmt::Display) -> Self {
        Self { curl_flags: format!("--cert $PKI/{node}.crt --key $PKI/{node}.key"), query: "" }
    }

    pub fn server() -> Self {
        let curl_flags = format!("--cert $PKI/admin.crt --key $PKI/admin.key -H Impersonate-User:{SERVER_ACCOUNT}");
        Self { curl_flags, query: "" }
    }

    /// Its writes are admitted or rejected as usual, but change nothing.
    pub fn dry_run(self) -> Self {
        Self { query: "?dryRun=All", ..self }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.call("GET", path, "json", "")
    }

    #[track_caller]
    pub fn create(&self, collection: &str, object: &Value) -> Reply {
        self.call("POST", collection, "json", object)
    }

    #[track_caller]
    pub fn delete(&self, path: &str) -> Reply {
        self.call("DELETE", path, "json", "")
    }

    /// kube-apiserver then ignores the query, so a dry run has to be among the `options`.
    #[track_caller]
    pub fn delete_with(&self, path: &str, options: &Value) -> Reply {
        self.call("DELETE", path, "json", options)
    }

    /// An array is sent as a JSON patch, and an object as a strategic merge patch.
    #[track_caller]
    pub fn patch(&self, path: &str, patch: &Value) -> Reply {
        self.call("PATCH", path, if patch.is_array() { "json-patch+json" } else { "strategic-merge-patch+json" }, patch)
    }

    #[track_caller]
    fn call(&self, method: &str, path: &str, media_type: &str, body: impl ToString) -> Reply {
        let Self { curl_flags, query } = self;
        let request = format!("-X {method} -H Content-Type:application/{media_type} --data-binary @-");
        // For curl's own user agent, kube-apiserver would indent its response.
        sh(format!("curl -A test --cacert $PKI/ca.crt {curl_flags} {request} 'https://10.77.0.1:6443{path}{query}'"))
            .stdin(body)
            .reply()
    }
}
