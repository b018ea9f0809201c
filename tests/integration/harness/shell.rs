//! Runs bash, with the program under test and `lab` on PATH, and the lab's certificates in `$PKI`.
//!
//! Each way to run a command states the exit status that it expects, so a failed command cannot pass for one that
//! printed nothing.

use std::ffi::{OsStr, OsString};
use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

use super::wait::report_if_slow;
use super::{Reply, Value, assert_has, lab_dir, wait_for, wait_for_some, wait_for_text};

#[must_use = "a command does nothing until it is run"]
pub struct Shell {
    script: String,
    variables: Vec<(String, OsString)>,
    input: String,
}

/// What a command printed, without leading and trailing white space.
#[derive(Debug)]
pub struct Output {
    #[expect(dead_code, reason = "shown when an assertion fails")]
    script: String,
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn sh(script: impl AsRef<str>) -> Shell {
    Shell { script: script.as_ref().into(), variables: Vec::new(), input: String::new() }
}

impl Shell {
    pub fn env(mut self, variable: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((variable.into(), value.as_ref().into()));
        self
    }

    pub fn stdin(mut self, input: impl ToString) -> Self {
        self.input = input.to_string();
        self
    }

    /// For a command that may succeed or fail. The output of a failure is in the error.
    pub fn try_run(&self) -> Result<Output, Output> {
        let output = self.run();
        if output.code == 0 { Ok(output) } else { Err(output) }
    }

    /// Requires success, and returns standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        self.exits_with(&[0]).stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// Requires this exit code, and returns standard output followed by standard error.
    #[track_caller]
    pub fn exits(self, code: i32) -> String {
        self.exits_with(&[code]).both()
    }

    /// Requires one of these exit codes.
    #[track_caller]
    pub fn exits_with(self, codes: &[i32]) -> Output {
        let started = Instant::now();
        let output = self.run();
        report_if_slow(started, &self.script);
        assert!(codes.contains(&output.code), "expected an exit code in {codes:?}: {output:#?}");
        output
    }

    /// Requires a failure that mentions `cause`.
    #[track_caller]
    pub fn fails_with(self, cause: &str) {
        let started = Instant::now();
        let output = self.try_run().expect_err("the command should have failed");
        report_if_slow(started, &self.script);
        assert_has(&output.both(), cause);
    }

    /// Repeats the command until it succeeds, and returns standard output.
    #[track_caller]
    pub fn wait_until_ok(self) -> String {
        self.wait_for_output("")
    }

    /// Repeats the command until it succeeds with `part` in its standard output.
    #[track_caller]
    pub fn wait_for_output(self, part: &str) -> String {
        wait_for(|| self.run(), |output| output.code == 0 && output.stdout.contains(part)).stdout
    }

    /// Repeats the command until it fails and mentions `cause`.
    #[track_caller]
    pub fn wait_for_failure(self, cause: &str) -> String {
        wait_for(|| self.run(), |output| output.code != 0 && output.both().contains(cause)).both()
    }

    /// For a script that ends in `curl ARGUMENTS`. Requires an HTTP response.
    #[track_caller]
    pub fn reply(self) -> Reply {
        self.try_reply().expect("no HTTP response")
    }

    /// As [`Shell::reply`], where the server may not answer.
    pub fn try_reply(self) -> Result<Reply, Output> {
        let output = self.env("CURL_HOME", &*CURL_HOME).run();
        let (body, code) = output.stdout.rsplit_once('\n').unwrap_or(("", &output.stdout));
        // curl also fails when a server responds before it has read the whole request, so its exit code does not
        // decide.
        match code.parse() {
            Ok(code @ 200..) => Ok(Reply::new(code, body)),
            _ => Err(output),
        }
    }

    /// Starts the command in a process group of its own.
    pub fn spawn(self) -> Background {
        let log = NamedTempFile::new_in(lab_dir().join("log")).unwrap();
        let append = || std::fs::File::options().append(true).open(log.path()).unwrap();
        let child = self.command().stdout(append()).stderr(append()).process_group(0).spawn().unwrap();
        Background { child, log, started: Instant::now() }
    }

    fn run(&self) -> Output {
        let output = self.command().output().unwrap();
        let trimmed = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        Output {
            script: self.script.clone(),
            code: output.status.code().unwrap_or(-1),
            stdout: trimmed(&output.stdout),
            stderr: trimmed(&output.stderr),
        }
    }

    fn command(&self) -> Command {
        let root = env!("CARGO_MANIFEST_DIR");
        let built = Path::new(env!("CARGO_BIN_EXE_holdfast")).parent().unwrap();
        let script = format!("lab() {{ '{root}/hack/'${{LAB_SCRIPT:-lab}} \"$@\"; }}\n{}", self.script);

        let mut command = Command::new("bash");
        command.args(["-O", "inherit_errexit", "-eo", "pipefail", "-c", &script]).current_dir(lab_dir());
        command.env("PATH", format!("{}:{}", built.display(), std::env::var("PATH").unwrap()));
        command.env("ROOT", root).env("PKI", lab_dir().join("pki"));
        command.env("KUBECACHEDIR", lab_dir().join("kubectl-cache"));
        // The lab has no route out, so a proxy that this machine uses would swallow every call.
        for variable in ["http_proxy", "https_proxy", "all_proxy", "no_proxy"] {
            command.env_remove(variable).env_remove(variable.to_uppercase());
        }
        command.envs(self.variables.iter().cloned());

        if self.input.is_empty() {
            command.stdin(Stdio::null());
        } else {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(self.input.as_bytes()).unwrap();
            file.rewind().unwrap();
            command.stdin(file);
        }
        command
    }
}

impl Output {
    pub fn both(&self) -> String {
        format!("{}\n{}", self.stdout, self.stderr)
    }
}

/// A directory whose `.curlrc` makes curl print the status code on a last line.
static CURL_HOME: LazyLock<PathBuf> = LazyLock::new(|| {
    let options = "silent\nshow-error\nmax-time = 30\nwrite-out = \"\\n%{http_code}\"\n";
    std::fs::write(lab_dir().join(".curlrc"), options).unwrap();
    lab_dir()
});

/// A command that runs until this is dropped.
pub struct Background {
    child: Child,
    log: NamedTempFile,
    started: Instant,
}

impl Background {
    /// Its standard output and standard error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap()).into()
    }

    #[track_caller]
    pub fn wait_for_log(&self, part: &str) -> String {
        wait_for_text(|| self.log(), part)
    }

    pub fn age(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Waits for its exit code.
    #[track_caller]
    pub fn wait(&mut self) -> i32 {
        wait_for_some(|| self.child.try_wait().unwrap()).code().unwrap_or(-1)
    }

    /// Sends SIGTERM, and requires a clean exit.
    #[track_caller]
    pub fn terminate(&mut self) {
        self.kill_command("TERM").ok();
        assert_eq!(self.wait(), 0, "{}", self.log());
    }

    fn kill_command(&self, signal: &str) -> Shell {
        sh(format!("kill -{signal} -- -{}", self.pid()))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let is_running = self.child.try_wait().is_ok_and(|status| status.is_none());
        if is_running {
            // It may exit by itself meanwhile.
            let _ = self.kill_command("KILL").try_run();
            let _ = self.child.wait();
        }
    }
}

/// Runs a script when dropped, so that a failed test also leaves the cluster as it found it.
#[must_use = "the script runs as soon as this is dropped"]
pub struct Cleanup(pub String);

impl Drop for Cleanup {
    fn drop(&mut self) {
        let result = sh(&self.0).try_run();
        assert!(result.is_ok() || std::thread::panicking(), "{result:?}");
    }
}
