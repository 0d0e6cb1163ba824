//! Keeps the pages of a list small in bytes. A page is in memory three times while it is parsed, and one
//! object may have over a megabyte.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use http::{Request, Response};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use kube::Client;
use kube::client::Body;

/// What the watcher is to ask for. [`Pages`] lowers it.
pub(super) const MOST_OBJECTS: u32 = 100;
/// The size of one page decides how many objects the next may have, so that it is about this large.
const USUAL_BYTES: usize = 256 << 10;
/// A larger page is broken off, and asked for again with fewer objects.
const MOST_BYTES: usize = 2 << 20;

/// Of one kind.
pub(super) struct Pages {
    objects: AtomicUsize,
}

impl Pages {
    pub(super) fn new() -> Self {
        Self { objects: (MOST_OBJECTS as usize).into() }
    }

    pub(super) async fn fetch(
        &self,
        client: &Client,
        request: Request<Body>,
    ) -> kube::Result<Response<Body>> {
        let (head, _) = request.into_parts();
        loop {
            let (objects, mut head) = (self.objects.load(Relaxed), head.clone());
            let uri = head.uri.to_string().replacen(
                &format!("limit={MOST_OBJECTS}"),
                &format!("limit={objects}"),
                1,
            );
            head.uri =
                uri.try_into().map_err(|error| kube::Error::HttpError(http::Error::from(error)))?;
            let response = client.send(Request::from_parts(head, Body::empty())).await?;
            if !response.status().is_success() {
                return Ok(response);
            }
            let (head, body) = response.into_parts();
            match Limited::new(body, if objects > 1 { MOST_BYTES } else { usize::MAX })
                .collect()
                .await
            {
                Ok(page) => {
                    let page = page.to_bytes();
                    let next = objects * USUAL_BYTES / page.len().max(1);
                    self.objects.store(next.clamp(1, MOST_OBJECTS as usize), Relaxed);
                    return Ok(Response::from_parts(head, page.into()));
                }
                Err(error) if error.is::<LengthLimitError>() => {
                    self.objects.store(objects.div_ceil(8), Relaxed)
                }
                Err(error) => return Err(kube::Error::Service(error)),
            }
        }
    }
}
