//! The `nccl-bench` program.

fn main() -> std::process::ExitCode {
    nccl_bench::cli::main()
}
