//! What every HTTP door shares: bounded bodies, and refusals as a Kubernetes `Status`.

mod body;
pub mod probes;

use std::fmt;

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse, ResponseError};
use serde_json::{Value, json};

pub use self::body::{check_depth, read_body};
use crate::cluster::Refusal;

impl Refusal {
    pub fn status(&self) -> Value {
        let reason = match self.code {
            400 => "BadRequest",
            401 => "Unauthorized",
            403 => "Forbidden",
            404 => "NotFound",
            405 => "MethodNotAllowed",
            406 => "NotAcceptable",
            408 | 504 => "Timeout",
            409 => "Conflict",
            410 => "Expired",
            413 => "RequestEntityTooLarge",
            415 => "UnsupportedMediaType",
            422 => "Invalid",
            429 => "TooManyRequests",
            503 => "ServiceUnavailable",
            _ => "InternalError",
        };
        let Self { code, message } = self;
        json!({"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure", "code": code, "reason": reason, "message": message})
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl ResponseError for Refusal {
    fn status_code(&self) -> StatusCode {
        StatusCode::from_u16(self.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    fn error_response(&self) -> HttpResponse {
        HttpResponse::build(self.status_code()).json(self.status())
    }
}

pub async fn no_such_path(request: HttpRequest) -> HttpResponse {
    Refusal::new(404, format!("nothing is served at {:.200}", request.path())).error_response()
}

pub async fn no_such_method(request: HttpRequest) -> HttpResponse {
    Refusal::new(405, format!("{:.200} does not take {:.16}", request.path(), request.method().as_str()))
        .error_response()
}

/// A route that answers a method that it lacks with a `Status`.
pub fn resource(path: impl actix_router::IntoPatterns) -> actix_web::Resource {
    actix_web::web::resource(path).default_service(actix_web::web::to(no_such_method))
}
