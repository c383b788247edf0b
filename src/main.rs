//! The `waltee` program.

/// Tasks move between threads, and glibc's `malloc` keeps what was freed in an arena for each. In time
/// every arena holds a copy of the tasks' buffers. `.cargo/config.toml` has jemalloc's threads share one.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    waltee::main()
}
