//! Limits how many requests of one caller do something at a time. Other callers do not wait for them.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use actix_web::HttpRequest;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Connection;
use super::budget::Caller;

pub struct Turns {
    per_caller: usize,
    /// A caller's semaphore lives while one of its requests holds or awaits a turn.
    semaphores: Mutex<BTreeMap<Caller, Weak<Semaphore>>>,
}

impl Turns {
    pub const fn new(per_caller: usize) -> Self {
        Self { per_caller, semaphores: Mutex::new(BTreeMap::new()) }
    }

    /// The turn lasts until the result is dropped. A request whose caller is not known needs none.
    pub async fn wait(&self, request: &HttpRequest) -> Option<OwnedSemaphorePermit> {
        let semaphore = self.semaphore_of(Connection::of(request)?.caller());
        semaphore.acquire_owned().await.ok()
    }

    fn semaphore_of(&self, caller: Caller) -> Arc<Semaphore> {
        let mut semaphores = self.semaphores.lock();
        if let Some(semaphore) = semaphores.get(&caller).and_then(Weak::upgrade) {
            return semaphore;
        }

        semaphores.retain(|_, semaphore| semaphore.strong_count() > 0);
        let semaphore = Arc::new(Semaphore::new(self.per_caller));
        semaphores.insert(caller, Arc::downgrade(&semaphore));
        semaphore
    }
}
