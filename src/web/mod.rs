//! What every HTTP door shares: bounded bodies, and refusals as a Kubernetes `Status`.

mod body;
pub mod probes;

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse, ResponseError};

pub use self::body::{check_depth, read_body};
use crate::cluster::Refusal;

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
