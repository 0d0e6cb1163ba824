//! A stand-in for the API server. It stores the GPUNode of node `n1`, where pod `team/job` has finished.

use std::net::TcpListener;
use std::sync::Mutex;
use std::time::Instant;

use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};
use serde_json::{Value, json};

use super::Node;

#[derive(Default)]
pub struct Cluster {
    pub gpu_node: Value,
    pub writes: u32,
    /// Answers every call with 429, and notes when it came.
    pub throttled: Option<Vec<Instant>>,
}

async fn serve(
    request: HttpRequest,
    body: web::Bytes,
    cluster: web::Data<Mutex<Cluster>>,
) -> HttpResponse {
    let mut cluster = cluster.lock().unwrap();
    if let Some(calls) = &mut cluster.throttled {
        calls.push(Instant::now());
        let status =
            json!({"code": 429, "message": "slow down", "details": {"retryAfterSeconds": 2}});
        return HttpResponse::TooManyRequests().json(status);
    }
    let sent: Value = serde_json::from_slice(&body).unwrap_or_default();
    let path = request.path().trim_start_matches("/apis/gpu.cozystack.io/v1alpha1/");
    match (request.method().as_str(), path) {
        ("GET", "/api/v1/nodes/n1") => {
            return HttpResponse::Ok().json(json!({"metadata": {"name": "n1", "uid": "u1"}}));
        }
        ("GET", "/api/v1/pods") => {
            let finished = json!({"metadata": {"namespace": "team", "name": "job"}});
            // A tenant may set this time, which is past the last one that jiff has.
            let managers = json!([{"time": "9999-12-31T00:00:00Z"}]);
            let odd =
                json!({"metadata": {"namespace": "b", "name": "b", "managedFields": managers}});
            return HttpResponse::Ok().json(json!({"metadata": {}, "items": [odd, finished]}));
        }
        ("GET", "gpunodes/n1") if cluster.gpu_node.is_object() => {}
        ("POST", "gpunodes") | ("PATCH", "gpunodes/n1/status") => {
            json_patch::merge(&mut cluster.gpu_node, &sent);
            cluster.writes += 1;
        }
        _ => return HttpResponse::NotFound().json(json!({"code": 404, "reason": "NotFound"})),
    }
    HttpResponse::Ok().json(&cluster.gpu_node)
}

/// Serves until the process ends, and writes the node's kubeconfig.
pub fn start(node: &Node) -> web::Data<Mutex<Cluster>> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let kubeconfig = json!({
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
    });
    std::fs::write(node.path("kubeconfig"), kubeconfig.to_string()).unwrap();
    let cluster = web::Data::new(Mutex::default());
    let shared = cluster.clone();
    let app = move || App::new().app_data(shared.clone()).default_service(web::to(serve));
    std::thread::spawn(move || {
        let server = HttpServer::new(app).workers(1).disable_signals().listen(listener).unwrap();
        actix_web::rt::System::new().block_on(async { server.run().await })
    });
    cluster
}
