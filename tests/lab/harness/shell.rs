//! Runs bash, with the program under test and `lab` on PATH, and the lab's certificates in `$PKI`.

use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::NamedTempFile;

use super::{Value, assert_has, lab_dir};

pub struct Shell(Command, String);

#[derive(Debug)]
pub struct Output {
    #[expect(dead_code, reason = "shown when an assertion fails")]
    command: String,
    pub code: i32,
    pub out: String,
    pub err: String,
}

/// An HTTP answer.
#[derive(Debug)]
pub struct Reply {
    pub code: u16,
    pub body: Value,
}

pub fn sh(line: impl AsRef<str>) -> Shell {
    let (root, built) = (env!("CARGO_MANIFEST_DIR"), Path::new(env!("CARGO_BIN_EXE_holdfast")).parent().unwrap());
    let path = format!("{}:{}", built.display(), std::env::var("PATH").unwrap());
    let mut command = Command::new("bash");
    let script = format!("lab() {{ '{root}/hack/lab' \"$@\"; }}\n{}", line.as_ref());
    command.args(["-eo", "pipefail", "-c", &script]).current_dir(lab_dir()).stdin(Stdio::null());
    command.env("PATH", path).env("ROOT", root).env("PKI", lab_dir().join("pki"));
    command.env("KUBECACHEDIR", lab_dir().join("kubectl-cache"));
    // The lab has no way out, so a proxy that this machine uses would swallow every call.
    for variable in ["http_proxy", "https_proxy", "all_proxy", "no_proxy"] {
        command.env_remove(variable).env_remove(variable.to_uppercase());
    }
    Shell(command, line.as_ref().into())
}

impl Shell {
    pub fn env(mut self, variable: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.env(variable, value);
        self
    }

    pub fn stdin(mut self, input: impl ToString) -> Self {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input.to_string().as_bytes()).and_then(|()| file.rewind()).unwrap();
        self.0.stdin(file);
        self
    }

    pub fn run(mut self) -> Output {
        let output = self.0.output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim().into());
        Output { command: self.1, code: output.status.code().unwrap_or(-1), out, err }
    }

    /// What it printed, given that it exits with `code`.
    #[track_caller]
    pub fn exits(self, code: i32) -> String {
        let output = self.run();
        assert_eq!(output.code, code, "{output:#?}");
        format!("{}\n{}", output.out, output.err)
    }

    /// Its standard output, given that it succeeds.
    #[track_caller]
    pub fn ok(self) -> String {
        let output = self.run();
        assert_eq!(output.code, 0, "{output:#?}");
        output.out
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    pub fn fails_with(self, cause: &str) {
        let output = self.run();
        assert_ne!(output.code, 0, "{output:#?}");
        assert_has(&(output.out + &output.err), cause);
    }

    /// For a command that ends in `curl ARGUMENTS`. The code is 0 if nothing answered.
    pub fn reply(self) -> Reply {
        let printed = self.env("CURL_HOME", curl_home()).run().out;
        let (body, code) = printed.rsplit_once('\n').unwrap_or(("", &printed));
        Reply { code: code.parse().unwrap(), body: serde_json::from_str(body).unwrap_or_else(|_| body.into()) }
    }

    pub fn spawn(mut self) -> Background {
        let log = NamedTempFile::new().unwrap();
        let out = std::fs::File::options().append(true).open(log.path()).unwrap();
        Background {
            child: self.0.stdout(out.try_clone().unwrap()).stderr(out).process_group(0).spawn().unwrap(),
            log,
            started: std::time::Instant::now(),
        }
    }
}

fn curl_home() -> &'static Path {
    static HOME: std::sync::LazyLock<std::path::PathBuf> = std::sync::LazyLock::new(|| {
        std::fs::write(lab_dir().join(".curlrc"), "silent\nmax-time = 30\nwrite-out = \"\\n%{http_code}\"\n").unwrap();
        lab_dir()
    });
    &HOME
}

impl Reply {
    #[track_caller]
    pub fn is(self, code: u16, part: &str) -> Value {
        assert_eq!(self.code, code, "{self:?}");
        assert_has(&self.body.to_string(), part);
        self.body
    }
}

/// A command that runs until this is dropped.
pub struct Background {
    child: Child,
    log: NamedTempFile,
    started: std::time::Instant,
}

impl Background {
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap()).into()
    }

    pub fn age(&self) -> std::time::Duration {
        self.started.elapsed()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: &str) {
        sh(format!("kill -{signal} -- -{}", self.pid())).run();
    }

    /// Its exit code.
    #[track_caller]
    pub fn wait(&mut self) -> i32 {
        super::until(|| self.child.try_wait().unwrap(), Option::is_some).unwrap().code().unwrap_or(-1)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            self.signal("KILL");
            let _ = self.child.wait();
        }
    }
}
