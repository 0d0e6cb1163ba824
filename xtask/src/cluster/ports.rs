//! A block of loopback ports for one cluster.
//!
//! A cluster owns its block by listening on the first port, so two that start at once never share
//! one, and a stopped service finds its port free again. Blocks lie below the range from which the
//! kernel serves outgoing connections.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use anyhow::{Result, bail};

use super::Folder;

const FILE: &str = "run/ports";
const LOWEST: u16 = 20_000;
const BLOCKS: u16 = 600;
const BLOCK_SIZE: u16 = 16;

#[derive(Clone, Copy)]
pub struct Ports(u16);

impl Ports {
    /// The block is ours while the listener lives.
    pub fn reserve() -> Result<(Self, TcpListener)> {
        let mut blocks: Vec<_> =
            (0..BLOCKS).map(|index| Self(LOWEST + index * BLOCK_SIZE)).collect();
        fastrand::shuffle(&mut blocks);
        for ports in blocks {
            if let Ok(listener) = TcpListener::bind(ports.balancer())
                && (1..BLOCK_SIZE).all(|offset| TcpListener::bind(ports.at(offset)).is_ok())
            {
                return Ok((ports, listener));
            }
        }
        bail!("found no {BLOCK_SIZE} free ports in a row on 127.0.0.1, from {LOWEST} up")
    }

    pub fn save(self, folder: &Folder) -> Result<()> {
        folder.write(FILE, &self.0.to_string())
    }

    pub fn load(folder: &Folder) -> Result<Self> {
        Ok(Self(folder.read(FILE)?.parse()?))
    }

    pub fn balancer(self) -> SocketAddr {
        self.at(0)
    }

    pub fn api_server(self) -> SocketAddr {
        self.at(1)
    }

    pub fn etcd_client(self) -> SocketAddr {
        self.at(2)
    }

    pub fn etcd_peer(self) -> SocketAddr {
        self.at(3)
    }

    pub fn webhook(self, replica: u16) -> SocketAddr {
        self.at(4 + replica)
    }

    pub fn extender(self, replica: u16) -> SocketAddr {
        self.at(6 + replica)
    }

    pub fn extender_balancer(self) -> SocketAddr {
        self.at(10)
    }

    pub fn webhook_probes(self, replica: u16) -> SocketAddr {
        self.at(8 + replica)
    }

    pub fn scheduler_probes(self, replica: u16) -> SocketAddr {
        self.at(14 + replica)
    }

    pub fn controller_probes(self, replica: u16) -> SocketAddr {
        self.at(12 + replica)
    }

    fn at(self, offset: u16) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.0 + offset).into()
    }
}
