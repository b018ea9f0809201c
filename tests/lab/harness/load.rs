//! Calls that go on while something is done to Holdfast.

use super::{Background, Scene, until};

pub struct Load(Background);

impl Load {
    pub fn start(scene: &Scene, calls: &str) -> Self {
        Self(
            scene
                .sh(format!(
                    "while sleep 0.1; do if {{ {calls}; }} >/dev/null; then echo fine; else echo FAILED; fi; done"
                ))
                .spawn(),
        )
    }

    /// After a few more rounds.
    #[track_caller]
    pub fn assert_no_call_failed(self) {
        let so_far = self.0.log().lines().count();
        let log = until(|| self.0.log(), |log| log.lines().count() > so_far + 2);
        // By exit code, since kubectl also prints warnings of its own.
        assert!(log.contains("fine") && !log.contains("FAILED"), "{}", log.replace("fine\n", ""));
        println!("{so_far} rounds of calls");
    }
}
