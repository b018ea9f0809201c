//! Admission policies that make kube-apiserver reject chosen calls.

use super::{Cleanup, SERVER_ACCOUNT, TestEnv, call, create, json, wait_until};

/// The message of the policies that [`deny`] creates.
pub const DENIAL: &str = "frozen by the test";

/// Denies the calls in the test's namespace for which the CEL expression `when` holds, until the result is dropped.
pub fn deny(env: &TestEnv, operations: &[&str], resources: &[&str], when: &str) -> Cleanup {
    deny_in(&env.namespace, operations, resources, when)
}

pub fn deny_in(namespace: &str, operations: &[&str], resources: &[&str], when: &str) -> Cleanup {
    let name = format!("deny-{:08x}", fastrand::u32(..));
    let rule = |operations: &[&str], resources: &[&str]| json!({"apiGroups": ["*"], "apiVersions": ["v1"], "operations": operations, "resources": resources});
    // The policy also denies a ServiceAccount of its own name, which shows when it has taken effect.
    let is_denied = format!("request.resource.resource == 'serviceaccounts' ? request.name == '{name}' : ({when})");
    let policy = json!({
        "matchConstraints": {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "resourceRules": [rule(operations, resources), rule(&["CREATE"], &["serviceaccounts"])],
        },
        "validations": [{"expression": format!("!({is_denied})"), "message": DENIAL, "reason": "Forbidden"}],
    });
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    let api = "/apis/admissionregistration.k8s.io/v1";
    for (resource, spec) in [("validatingadmissionpolicies", policy), ("validatingadmissionpolicybindings", binding)] {
        create(&format!("{api}/{resource}"), &json!({"metadata": {"name": name}, "spec": spec}));
    }

    let probe = json!({"metadata": {"name": name}}).to_string();
    wait_until(|| {
        call("POST", &format!("/api/v1/namespaces/{namespace}/serviceaccounts?dryRun=All"), &probe).code == 403
    });
    Cleanup(format!("kubectl delete validatingadmissionpolicybinding,validatingadmissionpolicy {name}"))
}

pub fn deny_to_server(env: &TestEnv, operation: &str, resource: &str, name: &str) -> Cleanup {
    let when = format!("request.userInfo.username == '{SERVER_ACCOUNT}' && request.name == '{name}'");
    deny(env, &[operation], &[resource], &when)
}
