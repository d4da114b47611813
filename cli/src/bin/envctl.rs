fn main() -> std::process::ExitCode {
    rollcage_cli::envctl()
}
