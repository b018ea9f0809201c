//! Helpers that Holdfast's actix-web servers share, in the control plane, in the gateway and on edge nodes.
//!
//! This file turns errors into responses: a [`StatusError`], an unknown path and an unsupported method are all answered
//! with a Kubernetes `Status` object. The other files are:
//!
//! | File | Purpose |
//! |---|---|
//! | [`server`] | An HTTP server whose memory is bounded, whatever its clients do |
//! | `budget`, `connection` | The memory that all connections share; what each is charged for |
//! | `socket` | Observing a connection's reads and writes |
//! | `body`, `json_depth` | Reading a request's body within limits; rejecting JSON that is nested too deeply |
//! | `turns` | Limiting how many requests of one caller do something at a time |
//! | [`metrics`], [`probes`] | Answering a scrape; a server for metrics and health checks |

mod body;
mod budget;
mod connection;
mod json_depth;
pub mod metrics;
pub mod probes;
pub mod server;
mod socket;
mod turns;

use actix_web::http::StatusCode;
use actix_web::http::header::RETRY_AFTER;
use actix_web::{HttpRequest, HttpResponse, ResponseError};

pub use self::body::{LARGE_BODY_BYTES, read_body};
pub use self::connection::{Charge, Connection};
pub use self::json_depth::check_depth;
pub use self::turns::Turns;
use crate::k8s::StatusError;

impl ResponseError for StatusError {
    fn status_code(&self) -> StatusCode {
        StatusCode::from_u16(self.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status_code());
        if self.status_code() == StatusCode::TOO_MANY_REQUESTS {
            // Kubernetes' clients retry a 429 only if it has this header.
            response.insert_header((RETRY_AFTER, "1"));
        }
        response.json(self.to_status())
    }
}

/// The handler for requests that match no route. It answers 404.
pub async fn no_such_path(request: HttpRequest) -> HttpResponse {
    let message = format!("nothing is served at {:.200}", request.path());
    StatusError::new(404, message).error_response()
}

async fn method_not_allowed(request: HttpRequest) -> HttpResponse {
    let message = format!("{:.200} does not take {:.16}", request.path(), request.method().as_str());
    StatusError::new(405, message).error_response()
}

/// Like actix-web's `resource`, but it answers an unsupported method with a `Status` instead of an empty body.
pub fn resource(path: impl actix_router::IntoPatterns) -> actix_web::Resource {
    actix_web::web::resource(path).default_service(actix_web::web::to(method_not_allowed))
}
