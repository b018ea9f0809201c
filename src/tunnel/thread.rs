//! The thread that carries the tunnel's bytes in a server or a gateway.
//!
//! A stream's tasks hand each chunk to one another, which between threads costs more than the work itself. And no list
//! or plan of a large fleet holds a stream up here.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("tunnel")
        .enable_all()
        .build()
        .expect("a thread can start")
});

/// The tasks and sockets that `start` makes belong to that thread.
pub fn with<T>(start: impl FnOnce() -> T) -> T {
    let _entered = RUNTIME.enter();
    start()
}

pub fn tasks() -> usize {
    LazyLock::get(&RUNTIME).map_or(0, |runtime| runtime.metrics().num_alive_tasks())
}
