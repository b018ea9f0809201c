//! An nftables table that exists only as long as this process needs it.
//!
//! The table has the flag `owner`, which ties it to the `nft` process that created it. That process reads its commands
//! from a pipe and exits when the pipe closes. So the kernel deletes the table even if Holdfast is killed, and a reload
//! of the host's firewall leaves it alone.
//!
//! Linux has that flag since 5.12. On an older kernel the table outlasts a killed process, until the next one starts.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::unix::pipe;
use tokio::process::{Child, ChildStdin, Command};
use tokio::time::timeout;
use tracing::warn;

/// nft prints nothing when a command succeeds. So each is followed by this one, whose answer marks the end of the output.
const END_COMMAND: &str = "describe tcp dport";
const END_ANSWER: &str = "payload expression";
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

/// A table of the family `inet`.
pub struct Table {
    name: String,
    is_owned: bool,
    nft: Nft,
}

impl Table {
    /// Creates the table, empty, in place of any that an earlier process left behind.
    pub async fn create(name: &str) -> anyhow::Result<Self> {
        let mut nft = Nft::start()?;
        // A table that exists cannot be given the flag.
        nft.delete_table(name)
            .await
            .context("the capability NET_ADMIN is missing, or another process has this table")?;

        let mut table = Self { name: name.to_owned(), is_owned: true, nft };
        if let Err(error) = table.replace("").await {
            table.is_owned = false;
            table.replace("").await?;
            warn!(table = name, %error, "this kernel cannot delete the nftables table if this process is killed");
        }
        Ok(table)
    }

    /// Replaces the table's chains in one transaction. `contents` is one line, with semicolons between statements.
    pub async fn replace(&mut self, contents: &str) -> anyhow::Result<()> {
        if self.nft.process.try_wait()?.is_some() {
            self.nft = Nft::start()?;
        }

        let flags = if self.is_owned { "flags owner;" } else { "" };
        let add = |contents: &str| format!("add table inet {} {{ {flags} {contents} }}", self.name);
        // Adding it first lets the deletion succeed whether or not the table existed.
        let commands = format!("{}; delete table inet {}; {}", add(""), self.name, add(contents));
        self.nft.run(&commands).await
    }

    /// Deletes the table, and returns once it is gone.
    pub async fn remove(mut self) -> anyhow::Result<()> {
        self.nft.process.kill().await?;
        if !self.is_owned {
            // The earlier nft may have got the signal that is stopping this process, as it does from systemd.
            Nft::start()?.delete_table(&self.name).await?;
        }
        Ok(())
    }

    /// Returns when nft has exited, which takes the table with it. [`Self::replace`] brings both back.
    pub async fn until_lost(&mut self) {
        let _ = self.nft.process.wait().await;
    }
}

/// A running `nft --interactive`.
struct Nft {
    input: ChildStdin,
    /// Both standard output and standard error.
    output: Lines<BufReader<pipe::Receiver>>,
    process: Child,
}

impl Nft {
    fn start() -> anyhow::Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        let mut command = Command::new("nft");
        command.arg("--interactive").stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        let mut process = command.kill_on_drop(true).spawn().context("cannot run nft")?;

        let input = process.stdin.take().context("nft has no input")?;
        let output = BufReader::new(pipe::Receiver::from_owned_fd(reader.into())?).lines();
        Ok(Self { input, output, process })
    }

    /// Succeeds whether or not the table exists.
    async fn delete_table(&mut self, name: &str) -> anyhow::Result<()> {
        self.run(&format!("add table inet {name}; delete table inet {name}")).await
    }

    async fn run(&mut self, commands: &str) -> anyhow::Result<()> {
        let exchange = async {
            self.input.write_all(format!("{commands}\n{END_COMMAND}\n").as_bytes()).await?;

            let mut first_error = None;
            loop {
                let line = self.output.next_line().await?.context("nft has exited")?;
                if line.starts_with(END_ANSWER) {
                    return anyhow::Ok(first_error);
                }
                first_error = first_error.or(line.contains("Error: ").then_some(line));
            }
        };

        let error = timeout(COMMAND_TIMEOUT, exchange).await.context("nft does not answer")??;
        ensure!(error.is_none(), "nft failed: {:.300}", error.unwrap_or_default());
        Ok(())
    }
}
