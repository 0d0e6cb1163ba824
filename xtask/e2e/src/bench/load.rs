//! A steady stream of HTTPS requests, on connections that are kept open as the API server keeps its own.
//!
//! The client is blocking and does little, since its own time is part of both sides of a ratio.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

const PER_SECOND: u32 = 1_000;
const CONNECTIONS: u32 = 8;

pub struct Load<'a> {
    pub url: String,
    /// PEM.
    pub authority: &'a [u8],
    pub body: &'a str,
}

impl Load<'_> {
    /// The answer, and then the milliseconds that each of so many more requests took. All must get that answer.
    pub fn run(&self, requests: u32) -> Result<(String, Vec<f64>)> {
        let agents = (0..CONNECTIONS).map(|_| self.agent()).collect::<Result<Vec<_>>>()?;
        let mut answer = String::new();
        for agent in &agents {
            answer = self.post(agent)?;
        }
        let start = Instant::now() + Duration::from_millis(10);
        let connection = |first: u32, agent: &ureq::Agent| {
            let turns = (first..requests).step_by(CONNECTIONS as usize);
            let due = turns.map(|turn| start + Duration::from_secs(turn.into()) / PER_SECOND);
            due.map(|due| self.timed(agent, due, &answer)).collect::<Result<Vec<_>>>()
        };
        let times = thread::scope(|scope| {
            let threads: Vec<_> = (0..)
                .zip(&agents)
                .map(|(first, agent)| scope.spawn(move || connection(first, agent)))
                .collect();
            threads
                .into_iter()
                .map(|thread| {
                    thread.join().map_err(|_| anyhow!("a connection's thread panicked"))?
                })
                .collect::<Result<Vec<_>>>()
        })?;
        Ok((answer, times.concat()))
    }

    fn timed(&self, agent: &ureq::Agent, due: Instant, expected: &str) -> Result<f64> {
        // One that a slow answer before it has held up counts from when it was due.
        let sent = due.checked_duration_since(Instant::now()).map_or(due, |pause| {
            thread::sleep(pause);
            Instant::now()
        });
        let answer = self.post(agent)?;
        let took = sent.elapsed();
        anyhow::ensure!(answer == expected, "the answer changed to {answer}");
        Ok(took.as_secs_f64() * 1e3)
    }

    fn post(&self, agent: &ureq::Agent) -> Result<String> {
        Ok(agent
            .post(&self.url)
            .content_type("application/json")
            .send(self.body)?
            .body_mut()
            .read_to_string()?)
    }

    fn agent(&self) -> Result<ureq::Agent> {
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(gpuclaim_e2e::provider())
            .root_certs(RootCerts::new_with_certs(&[Certificate::from_pem(self.authority)?]));
        // A global timeout would start a thread for each request, to resolve the address.
        let patience = Some(Duration::from_secs(10));
        let config = ureq::Agent::config_builder().tls_config(tls.build()).proxy(None);
        Ok(config
            .timeout_connect(patience)
            .timeout_recv_response(patience)
            .timeout_recv_body(patience)
            .build()
            .new_agent())
    }
}
