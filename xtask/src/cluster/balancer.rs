//! Stands in for a Service: each new connection goes to the next replica that is ready.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;

use super::{Folder, REPLICAS, member};

/// For each replica, where it serves and where its probes are.
pub type Replicas = [(SocketAddr, SocketAddr); REPLICAS.len()];

pub fn spawn(folder: Folder, replicas: Replicas, listener: TcpListener) {
    thread::spawn(move || {
        for (turn, caller) in listener.incoming().flatten().enumerate() {
            let folder = folder.clone();
            thread::spawn(move || {
                let mut replicas = replicas;
                replicas.rotate_left(turn % REPLICAS.len());
                let replica = replicas.into_iter().find_map(|(address, probes)| {
                    let probe = format!("http://{probes}/readyz");
                    member::answers(&folder, &probe).then(|| TcpStream::connect(address).ok())?
                });
                // With none ready the caller is hung up on, as by a Service without endpoints.
                if let Some(replica) = replica {
                    thread::scope(|scope| {
                        scope.spawn(|| relay(&caller, &replica));
                        relay(&replica, &caller);
                    });
                }
            });
        }
    });
}

fn relay(mut from: &TcpStream, mut to: &TcpStream) {
    // An error here is one side hanging up, which the other side learns from the shutdown.
    let _ = to.set_nodelay(true);
    let _ = io::copy(&mut from, &mut to);
    let _ = to.shutdown(Shutdown::Write);
}
