//! Serves the page's files and takes its questions, from nobody but a browser that was given the address.

use std::net::TcpListener;

use actix_web::http::header;
use actix_web::middleware::DefaultHeaders;
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};
use anyhow::{Result, anyhow};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use subtle::ConstantTimeEq;
use tokio::sync::{mpsc, oneshot};

use super::views::{Answer, Question};

const SCRIPT: &str = "text/javascript; charset=utf-8";
const TEXT: &str = "text/plain; charset=utf-8";
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! file {
    ($name:literal, $kind:expr) => {
        ($name, $kind, include_str!(concat!("../../../page/", $name)))
    };
}

const FILES: [(&str, &str, &str); 10] = [
    file!("index.html", "text/html; charset=utf-8"),
    file!("style.css", "text/css; charset=utf-8"),
    file!("icon.svg", "image/svg+xml"),
    file!("app.js", SCRIPT),
    file!("budgets.js", SCRIPT),
    file!("claims.js", SCRIPT),
    file!("dom.js", SCRIPT),
    file!("fleet.js", SCRIPT),
    file!("queue.js", SCRIPT),
    file!("usage.js", SCRIPT),
];

pub(super) type Asked = (Question, oneshot::Sender<Result<Answer>>);

struct Shared {
    token: String,
    questions: mpsc::Sender<Asked>,
}

/// Returns the page's address.
pub(super) fn start(listener: TcpListener) -> Result<(String, mpsc::Receiver<Asked>)> {
    let mut secret = [0; 24];
    getrandom::fill(&mut secret)
        .map_err(|error| anyhow!("cannot make the page's token: {error}"))?;
    let (token, (questions, asked)) = (BASE64_URL_SAFE_NO_PAD.encode(secret), mpsc::channel(16));
    let url = format!("http://{}/{token}/", listener.local_addr()?);
    let shared = web::Data::new(Shared { token, questions });
    let app = move || {
        let headers = DefaultHeaders::new()
            .add((header::CONTENT_SECURITY_POLICY, POLICY))
            .add((header::REFERRER_POLICY, "no-referrer"))
            .add((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
            .add((header::CROSS_ORIGIN_RESOURCE_POLICY, "same-origin"))
            .add((header::CACHE_CONTROL, "no-store"));
        App::new().app_data(shared.clone()).wrap(headers).default_service(web::to(serve))
    };
    tokio::spawn(HttpServer::new(app).workers(1).disable_signals().listen(listener)?.run());
    Ok((url, asked))
}

/// Another site can have its name point at 127.0.0.1, but cannot hide that name. Any port passes, for `ssh -L`.
fn is_for_loopback(request: &HttpRequest) -> bool {
    let host =
        request.headers().get(header::HOST).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let name = host
        .rsplit_once(':')
        .filter(|(_, port)| port.parse::<u16>().is_ok())
        .map_or(host, |(name, _)| name);
    ["127.0.0.1", "localhost"].contains(&name)
}

async fn serve(request: HttpRequest, shared: web::Data<Shared>) -> HttpResponse {
    let path = request.path().trim_start_matches('/');
    let (token, name) =
        path.split_once('/').map_or((path, None), |(token, name)| (token, Some(name)));
    if !is_for_loopback(&request) || !bool::from(token.as_bytes().ct_eq(shared.token.as_bytes())) {
        return HttpResponse::Forbidden()
            .content_type(TEXT)
            .body("Open the address that `kubectl gpu ui` has printed.\n");
    }
    if request.method() != "GET" {
        return HttpResponse::MethodNotAllowed().insert_header((header::ALLOW, "GET")).finish();
    }
    let name = match name {
        None => {
            return HttpResponse::TemporaryRedirect()
                .insert_header((header::LOCATION, format!("/{token}/")))
                .finish();
        }
        Some("") => "index.html",
        Some("data") => return ask(&request, &shared).await,
        Some(name) => name,
    };
    match FILES.iter().find(|(known, ..)| *known == name) {
        Some((_, kind, text)) => HttpResponse::Ok().content_type(*kind).body(*text),
        None => HttpResponse::NotFound().content_type(TEXT).body("The page has no such file.\n"),
    }
}

async fn ask(request: &HttpRequest, shared: &Shared) -> HttpResponse {
    let question = match web::Query::<Question>::from_query(request.query_string()) {
        Ok(question) => question.into_inner(),
        Err(error) => return HttpResponse::BadRequest().content_type(TEXT).body(error.to_string()),
    };
    let (reply, answer) = oneshot::channel();
    let _ = shared.questions.send((question, reply)).await;
    match answer.await.map_err(anyhow::Error::from).flatten() {
        Ok(Answer::Json(text)) => HttpResponse::Ok().content_type("application/json").body(text),
        Ok(Answer::Csv { name, text }) => HttpResponse::Ok()
            .content_type("text/csv; charset=utf-8")
            .insert_header(header::ContentDisposition::attachment(name))
            .body(text),
        Err(error) => HttpResponse::BadGateway().content_type(TEXT).body(format!("{error:#}")),
    }
}
