//! The `waltee` program.

fn main() -> std::process::ExitCode {
    waltee::main()
}
