//! Threads for tasks that block on the disk or compute for long: the spool's writers, the decoders
//! and the targets. A task has a thread only while it is polled, so an idle one costs none.
//!
//! Only a few polls start at once, since more threads would only contend for the cores. A poll that
//! lasts stops counting among those, so a slow task holds up the others for a moment at most.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::sync::LazyLock;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use async_task::Runnable;
pub use async_task::Task;
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tracing::Instrument;

/// A poll that has lasted this long makes way for the next.
const LONG_POLL: Duration = Duration::from_millis(5);
const MOST_IDLE: usize = 16;
/// Following DDL nests deeply, and an overflow would end the relay too. Only what is used takes memory.
const STACK_SIZE: usize = 8 << 20;

/// At least two, so that one step which waits does not leave the machine idle.
pub static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(2, |cores| cores.get().max(2)));

static POOL: Mutex<Pool> = Mutex::new(Pool {
    relay: VecDeque::new(),
    ordinary: VecDeque::new(),
    polls: Vec::new(),
    idle: 0,
    parked: Vec::new(),
    is_watched: false,
    is_short: false,
});

#[derive(Clone, Copy)]
pub enum Priority {
    /// The task is polled at once, however many others are running.
    Relay,
    Ordinary,
}

struct Pool {
    /// The tasks that are ready to be polled.
    relay: VecDeque<Runnable>,
    ordinary: VecDeque<Runnable>,
    /// When each running poll of an ordinary task began.
    polls: Vec<Instant>,
    /// The threads that wait or are starting. A thread that takes a task leaves one behind if it can.
    idle: usize,
    /// Those that wait. The last is woken first, so that a task stays on a few threads. Each
    /// thread has its own stack and cache of allocations, which a task fills.
    parked: Vec<Thread>,
    /// Whether an idle thread is waiting for a poll to become long.
    is_watched: bool,
    /// Whether the last attempt to start a thread failed.
    is_short: bool,
}

/// Starts a task in the present runtime and span. Awaiting it resumes its panic, and dropping it
/// cancels it unless it is detached.
pub fn spawn<T: Send + 'static>(
    priority: Priority,
    work: impl Future<Output = T> + Send + 'static,
) -> io::Result<Task<T>> {
    POOL.lock().keep_idle_thread()?;
    let (runtime, mut work) = (Handle::current(), Box::pin(work.in_current_span()));
    let work = poll_fn(move |context| {
        let _runtime = runtime.enter();
        work.as_mut().poll(context)
    });
    let builder = async_task::Builder::new().propagate_panic(true);
    let (runnable, task) = builder.spawn(|()| work, move |it| schedule(priority, it));
    runnable.schedule();
    Ok(task)
}

fn schedule(priority: Priority, runnable: Runnable) {
    let mut pool = POOL.lock();
    match priority {
        Priority::Relay => pool.relay.push_back(runnable),
        Priority::Ordinary => pool.ordinary.push_back(runnable),
    }
    release(pool);
}

/// Unlocks the pool, and wakes a thread if there is something for one to do.
/// If no thread can be had, the tasks wait for those that there are, and each call tries again.
fn release(mut pool: MutexGuard<Pool>) {
    let started = pool.keep_idle_thread();
    if !std::mem::replace(&mut pool.is_short, started.is_err())
        && let Err(error) = started
    {
        tracing::warn!(
            "cannot start a thread, so sources wait for each other: {error}; raise the limit on tasks or memory"
        );
    }
    let has_work = !pool.relay.is_empty()
        || !pool.ordinary.is_empty() && (!pool.is_watched || pool.has_room());
    let woken = pool.parked.pop_if(|_| has_work);
    drop(pool);
    if let Some(thread) = woken {
        thread.unpark();
    }
}

fn run_thread() {
    let mut pool = POOL.lock();
    loop {
        if let Some((runnable, began)) = pool.take() {
            pool.idle -= 1;
            release(pool);
            runnable.run();
            pool = POOL.lock();
            if let Some(index) = pool.polls.iter().position(|&it| Some(it) == began) {
                pool.polls.swap_remove(index);
            }
            if pool.idle >= MOST_IDLE {
                return release(pool);
            }
            pool.idle += 1;
        } else if pool.ordinary.is_empty() || pool.is_watched {
            wait(&mut pool, thread::park);
        } else {
            pool.is_watched = true;
            wait(&mut pool, || thread::park_timeout(LONG_POLL));
            pool.is_watched = false;
        }
    }
}

/// Unlocks the pool while this thread is parked.
fn wait(pool: &mut MutexGuard<Pool>, park: impl FnOnce()) {
    let this = thread::current();
    pool.parked.push(this.clone());
    MutexGuard::unlocked(pool, park);
    pool.parked.retain(|it| it.id() != this.id());
}

impl Pool {
    /// Returns the next task that may be polled, and its entry in `polls` if it has one.
    fn take(&mut self) -> Option<(Runnable, Option<Instant>)> {
        if let Some(runnable) = self.relay.pop_front() {
            return Some((runnable, None));
        }
        let (runnable, now) = (
            self.has_room().then(|| self.ordinary.pop_front())??,
            Instant::now(),
        );
        self.polls.push(now);
        Some((runnable, Some(now)))
    }

    /// Short polls wait for the disk too, so twice as many may run as there are cores.
    fn has_room(&self) -> bool {
        let now = Instant::now();
        let short = self.polls.iter().filter(|&&it| now - it < LONG_POLL);
        short.count() < 2 * *CORES
    }

    fn keep_idle_thread(&mut self) -> io::Result<()> {
        if self.idle == 0 {
            let thread = thread::Builder::new().name("blocking".into());
            thread.stack_size(STACK_SIZE).spawn(run_thread)?;
            self.idle = 1;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::panic::AssertUnwindSafe;
    use std::sync::{Arc, Barrier};

    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn tasks_that_block_keep_no_other_from_running() {
        let count = 8 * *CORES;
        let all_running = Arc::new(Barrier::new(count));
        let start = |_| {
            let all_running = all_running.clone();
            spawn(
                Priority::Ordinary,
                async move { all_running.wait().is_leader() },
            )
            .unwrap()
        };
        let leaders = join_all((0..count).map(start)).await;
        assert_eq!(leaders.into_iter().filter(|&it| it).count(), 1);
    }

    #[tokio::test]
    async fn a_waiting_task_has_no_thread() {
        const TASKS: usize = 5000;
        let all_waiting = Arc::new(tokio::sync::Barrier::new(TASKS));
        let start = |_| {
            let all_waiting = all_waiting.clone();
            let work = async move {
                let thread = thread::current().id();
                all_waiting.wait().await;
                thread
            };
            spawn(Priority::Ordinary, work).unwrap()
        };
        let threads = HashSet::<_>::from_iter(join_all((0..TASKS).map(start)).await);
        assert!(threads.len() < TASKS / 2, "{}", threads.len());
    }

    #[tokio::test]
    async fn a_panic_ends_only_its_task() {
        let task = spawn(Priority::Relay, async { panic!("on purpose") }).unwrap();
        let outcome: Result<(), _> = AssertUnwindSafe(task).catch_unwind().await;
        assert!(outcome.is_err());
        assert_eq!(spawn(Priority::Relay, async { 7 }).unwrap().await, 7);
    }
}
