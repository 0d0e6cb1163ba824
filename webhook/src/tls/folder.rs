//! A certificate in files, as cert-manager's or the user's Secret is mounted.
//!
//! The contents are polled: kubelet swaps such files through a symlink, which file events miss.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Certificates, TlsError};

const POLL: Duration = Duration::from_secs(1);

/// A folder with `tls.crt` and `tls.key`.
pub struct Folder {
    path: PathBuf,
    certificates: Certificates,
    /// What was installed last.
    served: Option<[Vec<u8>; 2]>,
}

impl Folder {
    /// Installs the folder's pair, which must be good.
    pub fn load(path: &Path, certificates: Certificates) -> Result<Self, TlsError> {
        let mut folder = Self { path: path.into(), certificates, served: None };
        folder.reload()?;
        Ok(folder)
    }

    /// Installs the pair if it has changed. After an error the old one is still served.
    pub fn reload(&mut self) -> Result<(), TlsError> {
        let read = |name| {
            let path = self.path.join(name);
            std::fs::read(&path).map_err(|cause| TlsError::Read { path, cause })
        };
        let pair = [read("tls.crt")?, read("tls.key")?];
        if self.served.as_ref() != Some(&pair) {
            self.certificates.install(&pair[0], &pair[1])?;
            self.served = Some(pair);
        }
        Ok(())
    }

    /// Reloads for ever.
    pub async fn follow(mut self) {
        let mut last_problem = None;
        loop {
            tokio::time::sleep(POLL).await;
            let problem = self.reload().err().map(|error| error.to_string());
            if let Some(cause) = problem.as_ref().filter(|_| problem != last_problem) {
                tracing::warn!(folder = %self.path.display(), cause, "still serving the old certificate");
            }
            last_problem = problem;
        }
    }
}
