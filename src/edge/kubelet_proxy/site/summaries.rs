//! Receives the [summaries of the site's slices](crate::k8s::site_slices) from the agent.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::SiteState;
use crate::edge::summary_socket::{MAX_MESSAGE_SIZE, Message};
use crate::k8s::site_slices::SliceSummaries;
use crate::timer::{Timer, TimerName};
use crate::tunnel::transport::wire;

const CONNECT_INTERVAL: Duration = Duration::from_secs(1);
/// Long enough for the agent to restart or to reconnect. A site's new endpoints can be late by this much.
const GRACE: Timer = Timer::from_secs(TimerName::SliceSummaryGrace, 30);

#[derive(Clone, Debug, PartialEq)]
pub enum Summaries {
    /// The proxy must watch all slices itself.
    Unavailable,
    /// They are likely to arrive soon after kube-apiserver is reachable, which is cheaper than listing all slices.
    Expected,
    Current(Arc<SliceSummaries>),
}

impl SiteState {
    /// Keeps [`Self::summaries`] up to date. It never returns.
    pub async fn follow_summaries(self: Arc<Self>, socket: PathBuf) {
        let receive = async {
            loop {
                if let Ok(mut agent) = UnixStream::connect(&socket).await {
                    while let Ok(message) = wire::receive(&mut agent, MAX_MESSAGE_SIZE).await {
                        self.set_summaries(message);
                    }
                    self.set_summaries(None);
                }
                sleep(CONNECT_INTERVAL).await;
            }
        };
        tokio::join!(receive, self.give_up_on_late_summaries(self.summaries.subscribe()));
    }

    fn set_summaries(&self, message: Message) {
        self.summaries.send_if_modified(|summaries| {
            let new = match message {
                Some(current) => Summaries::Current(Arc::new(current)),
                None if *summaries == Summaries::Unavailable => return false,
                None => Summaries::Expected,
            };
            std::mem::replace(summaries, new) != *summaries
        });
    }

    async fn give_up_on_late_summaries(&self, mut summaries: watch::Receiver<Summaries>) {
        loop {
            let _ = summaries.wait_for(|summaries| *summaries == Summaries::Expected).await;
            self.upstream.until_online().await;

            let end_of_the_wait = async {
                tokio::select! {
                    _ = summaries.wait_for(|summaries| *summaries != Summaries::Expected) => {}
                    _ = self.upstream.until_offline() => {}
                }
            };
            if timeout(GRACE.get(), end_of_the_wait).await.is_err() {
                info!("the agent sends no summaries of EndpointSlices; watching those of all sites");
                self.summaries.send_replace(Summaries::Unavailable);
            }
        }
    }
}
