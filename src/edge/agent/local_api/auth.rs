//! Decides who may call the local API.
//!
//! Listening on loopback keeps other machines out, but not a web page in a browser on the node, so requests from
//! browsers are rejected. If the agent has a token file, the caller must also present that token.

use std::path::Path;

use actix_web::HttpRequest;
use actix_web::http::header::{AUTHORIZATION, HOST, ORIGIN};
use subtle::ConstantTimeEq;

use crate::edge::agent::BYTE_ORDER_MARK;
use crate::k8s::StatusError;
use crate::parse;

const LOOPBACK_HOSTS: [&str; 3] = ["127.0.0.1", "localhost", "[::1]"];

/// Fails with the response that a rejected caller gets.
pub fn authorize(request: &HttpRequest, token_file: Option<&Path>) -> Result<(), StatusError> {
    if is_from_web_page(request) {
        return Err(StatusError::new(403, "this API does not accept requests from web pages"));
    }
    // This stops DNS rebinding: a page can point its own host name at 127.0.0.1, but cannot change the Host it sends.
    if !has_loopback_host(request) {
        return Err(StatusError::new(403, "the Host must be 127.0.0.1 or localhost"));
    }

    let Some(token_file) = token_file else { return Ok(()) };
    let expected = read_token(token_file)?;
    let presented = header(request, AUTHORIZATION.as_str()).and_then(parse::bearer_token).unwrap_or_default();
    let is_correct = bool::from(presented.as_bytes().ct_eq(expected.as_bytes()));
    if !is_correct {
        return Err(StatusError::new(401, "send the node's token as Authorization: Bearer TOKEN"));
    }
    Ok(())
}

/// A value that is not text becomes `?`, so that it is not mistaken for a missing header.
fn header<'a>(request: &'a HttpRequest, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or("?"))
}

fn is_from_web_page(request: &HttpRequest) -> bool {
    let has_origin = header(request, ORIGIN.as_str()).is_some();
    // A browser sends `none` when its user has entered the URL.
    let is_started_by_page = header(request, "sec-fetch-site").is_some_and(|site| site != "none");
    has_origin || is_started_by_page
}

fn has_loopback_host(request: &HttpRequest) -> bool {
    let Some(authority) = header(request, HOST.as_str()) else { return true };
    let host = match authority.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => host,
        _ => authority,
    };
    LOOPBACK_HOSTS.iter().any(|loopback| host.eq_ignore_ascii_case(loopback))
}

/// The file is read for each request, so that the token can be changed without a restart.
pub fn read_token(file: &Path) -> Result<String, StatusError> {
    let unusable = |cause: &str| StatusError::new(503, format!("the token file {} {cause}", file.display()));
    let content = std::fs::read_to_string(file).map_err(|error| unusable(&format!("cannot be read: {error}")))?;

    let token = content.trim_start_matches(BYTE_ORDER_MARK).trim();
    if token.is_empty() {
        return Err(unusable("is empty"));
    }
    Ok(token.to_owned())
}
