//! Adapts the objects for `holdfast install --external`, where the server runs outside the cluster.
//!
//! The webhooks and the APIService still refer to the Service `holdfast`, so that the name in the server's certificate
//! stays the same. That Service then leads to the external address instead of to pods.

use std::net::IpAddr;

use serde_json::json;

use super::objects::Object;
use crate::keys::{self, object};
use crate::net::Address;

/// Makes kube-apiserver call the server at `address`.
pub fn route_to(address: &Address, objects: &mut Vec<Object>) {
    // With --enable-aggregator-routing, kube-apiserver follows only Endpoints, so prefer those. But Endpoints can hold
    // neither a DNS name nor a loopback address.
    let use_endpoints = address.host.parse::<IpAddr>().is_ok_and(|ip| !ip.is_loopback());

    let ports = json!([{"name": "https", "port": address.port, "protocol": "TCP"}]);
    let service_spec = if use_endpoints {
        json!({"ports": ports})
    } else {
        json!({"type": "ExternalName", "externalName": address.host, "ports": ports})
    };

    for object in objects.iter_mut() {
        match object.kind() {
            "Service" => object.0["spec"] = service_spec.clone(),
            "APIService" => object.0["spec"]["service"]["port"] = address.port.into(),
            _ if object.calls_servers_directly() => {
                for webhook in object.webhooks_mut().into_iter().flatten() {
                    webhook["clientConfig"]["service"]["port"] = address.port.into();
                }
            }
            _ => {}
        }
    }

    if use_endpoints {
        objects.push(Object(json!({
            "apiVersion": "v1",
            "kind": "Endpoints",
            "metadata": {"name": object::SERVICE, "namespace": keys::NAMESPACE},
            "subsets": [{"addresses": [{"ip": address.host}], "ports": ports}],
        })));
    }
}
