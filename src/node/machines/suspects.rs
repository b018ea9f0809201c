//! Which Nodes whose machines seem gone may be deleted. Pure.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};

use crate::cluster::Uid;

/// Deletions count against the limit for this long, so that it is not passed a few at a time.
const MEMORY: SignedDuration = SignedDuration::from_mins(10);

#[derive(Default)]
pub struct Suspects {
    /// Since when every answer has been "gone".
    since: HashMap<Uid, Timestamp>,
    deletions: Vec<Timestamp>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Confirmed(Vec<Uid>),
    /// This many seem gone or were just deleted, which is more likely a wrong account than a fact.
    TooMany(usize),
}

impl Suspects {
    /// `gone` are all the Nodes with that answer in this round. Any other answer, or none, clears a Node.
    pub fn judge(&mut self, gone: &[Uid], delay: SignedDuration, limit: usize, now: Timestamp) -> Verdict {
        self.since = gone.iter().map(|uid| (uid.clone(), self.since.get(uid).copied().unwrap_or(now))).collect();
        self.deletions.retain(|time| now.duration_since(*time) < MEMORY);
        if !gone.is_empty() && gone.len() + self.deletions.len() > limit {
            return Verdict::TooMany(gone.len() + self.deletions.len());
        }
        let is_confirmed = |uid: &&Uid| self.since[*uid] < now && now.duration_since(self.since[*uid]) >= delay;
        Verdict::Confirmed(gone.iter().filter(is_confirmed).cloned().collect())
    }

    pub fn note_deletion(&mut self, now: Timestamp) {
        self.deletions.push(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(suspects: &mut Suspects, gone: &str, second: i64) -> Verdict {
        let gone: Vec<_> = gone.split_whitespace().map(Uid::from).collect();
        suspects.judge(&gone, SignedDuration::from_secs(60), 2, Timestamp::from_second(second).unwrap())
    }

    #[test]
    fn only_an_unbroken_run_of_answers_confirms() {
        let mut suspects = Suspects::default();
        for (gone, second) in [("a b", 0), ("a", 30), ("a b", 59)] {
            assert_eq!(judge(&mut suspects, gone, second), Verdict::Confirmed(vec![]));
        }
        assert_eq!(judge(&mut suspects, "a b", 60), Verdict::Confirmed(vec!["a".into()]));
    }

    #[test]
    fn many_at_once_or_one_after_another_stop_it() {
        let mut suspects = Suspects::default();
        assert_eq!(judge(&mut suspects, "a b c", 0), Verdict::TooMany(3));
        (0..2).for_each(|_| suspects.note_deletion(Timestamp::from_second(100).unwrap()));
        assert_eq!(judge(&mut suspects, "c", 200), Verdict::TooMany(3));
        assert_eq!(judge(&mut suspects, "c", 700), Verdict::Confirmed(vec!["c".into()]));
    }
}
